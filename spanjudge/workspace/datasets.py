"""Named lists of examples. A version's examples never change, except that erasing a trace takes its own with it."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from pydantic import ConfigDict, Field, JsonValue, with_config
from typing_extensions import TypedDict

from spanjudge.errors import UnknownName, UsageError
from spanjudge.experiments.database import erased_among, open_database
from spanjudge.experiments.datasets.examples import Example, Keys, read_examples
from spanjudge.experiments.datasets.files import NoHeader
from spanjudge.experiments.datasets.from_traces import EXAMPLE_FIELDS, example_of
from spanjudge.experiments.datasets.history import EXAMPLES, DatasetHistory
from spanjudge.experiments.datasets.versions import Addition, ExampleRow
from spanjudge.privacy.tombstones import Tombstones
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.views import literal
from spanjudge.text import normal_id
from spanjudge.workspace.operations import Service, operation

MAX_UPLOAD_BYTES = 32 << 20

_RESULTS = """
    WITH wanted AS (SELECT unnest(?::TEXT[]) AS trace_id, unnest(?::TEXT[]) AS session_id),
         found AS (FROM chosen_results WHERE status = 'ok')
    SELECT wanted.trace_id, name, score, label, explanation FROM wanted JOIN found USING (trace_id)
    UNION SELECT wanted.trace_id, name, score, label, explanation FROM wanted JOIN found USING (session_id)
          WHERE scope = 'session'
    ORDER BY ALL"""


class DatasetVersion(TypedDict):
    name: str
    version: int
    examples: int
    description: str | None
    created_at: str


@with_config(ConfigDict(extra="forbid"))
class ExampleEdit(TypedDict, total=False):
    """A field that is left out stays as it is."""

    id: str
    input: JsonValue
    expected: JsonValue
    metadata: dict[str, JsonValue]


@dataclass(frozen=True)
class SavedVersion:
    version: int
    description: str | None
    erased_traces: set[str]  # whose examples were left out


class DatasetService(Service):
    @operation("read", catch_up=False)
    def latest(self) -> list[DatasetVersion]:
        """The latest version of each dataset."""
        return self._versions("version = (SELECT max(version) FROM versions WHERE dataset = v.dataset)", ())

    @operation("read", catch_up=False)
    def versions(self, name: str) -> list[DatasetVersion]:
        """Every version of one dataset, newest first."""
        if versions := self._versions("dataset = ?", (name,)):
            return versions
        known = ", ".join(each["name"] for each in self.latest()) or "none"
        raise UnknownName(f"there is no dataset {name!r:.80} in {self.workspace.place}; it has {known:.300}")

    @operation("read", catch_up=False)
    def version(self, name: str, version: int | None = None) -> DatasetVersion:
        """By default the latest."""
        versions = self.versions(name)
        if found := next((each for each in versions if version in (None, each["version"])), None):
            return found
        first, last = versions[-1]["version"], versions[0]["version"]
        raise UnknownName(f"the dataset {name!r:.80} has versions {first} to {last}, and no version {version}")

    @operation("read", catch_up=False)
    def examples(
        self, name: str, version: int, *, id: str | None = None, limit: int = -1, offset: int = 0
    ) -> list[ExampleRow]:
        with closing(open_database(self.workspace.store.folder)) as database:
            return [*map(ExampleRow._make, database.rows(EXAMPLES, (name, version, id, limit, offset)))]

    @operation("experiment", catch_up=False)
    def save(self, name: str, examples: Sequence[ExampleRow], description: str | None = None) -> SavedVersion:
        """Make these the whole of the dataset's next version. The same examples again give the same version."""
        with self._writing(name) as history:
            rows, erased = self._storable(history, examples)
            if not history.version or rows != [*history.latest.values()]:
                history.write(remove=history.latest, add=rows, in_place=False)
            return SavedVersion(history.version, history.describe(description), erased)

    @operation("experiment", catch_up=False)
    def extend(
        self, name: str, examples: Sequence[ExampleRow], *, replace: bool = False, based_on: int | None = None
    ) -> Addition:
        """Make a version with these as well, each in the place of any with its id. `replace` removes the others."""
        if replace and not examples:
            raise UsageError("there are no examples to replace the dataset's with")
        with self._writing(name) as history:
            others = history.latest.keys() - {row.id for row in examples} if replace else set()
            return history.change(self._storable(history, examples)[0], others, based_on)

    @operation("experiment", catch_up=False)
    def add_file(
        self,
        name: str,
        content: Annotated[bytes, Field(max_length=MAX_UPLOAD_BYTES)],
        format: Annotated[str, Field(pattern=r"^\w{0,20}$")],
        *,
        input_keys: Keys = None,
        expected_keys: Keys = None,
        replace: bool = False,
        based_on: int | None = None,
    ) -> Addition:
        """`extend` with the rows of a file, in base64. Its `format` is csv, tsv, json, jsonl or parquet."""
        with TemporaryDirectory() as folder:
            (path := Path(folder, f"upload.{format}")).write_bytes(content)
            try:
                examples = read_examples(path, input_keys=input_keys, expected_keys=expected_keys)
            except UsageError as error:
                if isinstance(error, NoHeader):
                    error = NoHeader(error.cause, "name the input column and the expected column")
                raise UsageError(str(error).replace(str(path), "the file")) from None
        if not examples:
            raise UsageError("the file has no rows")
        return self.extend(name, [*map(ExampleRow.of, examples)], replace=replace, based_on=based_on)

    @operation("experiment", catch_up=False)
    def edit(
        self,
        name: str,
        examples: Sequence[ExampleEdit] = (),
        *,
        remove: Sequence[str] = (),
        description: str | None = None,
        based_on: int | None = None,
    ) -> Addition:
        """Make a version with these fields set and these ids removed. An example with no `id` is a new one.

        Given the version that it is `based_on`, it is refused with 409 if one of those examples has changed since.
        """
        self.versions(name)
        with self._writing(name) as history:
            named = [*remove, *(each["id"] for each in examples if "id" in each)]
            history.refuse_unseen(named, based_on, description=description is not None)
            if len(set(named)) < len(named):
                raise UsageError("an example is named twice")
            for id in set(named) - history.latest.keys():
                raise UnknownName(f"the dataset {name!r:.80} has no example {id!r:.80}")
            return history.change([_edited(history, each) for each in examples], remove, None, description)

    @operation("experiment", catch_up=False)
    def rename(self, name: str, to: str) -> DatasetVersion:
        """Its versions and its experiments go with it."""
        self.versions(name)
        with self._writing(name) as history:
            history.rename(to)
        return self.version(to)

    @operation("admin", catch_up=False)
    def delete(self, name: str, *, with_experiments: bool = False, based_on: int | None = None) -> None:
        """Delete every version for good. It is refused with 409 if there is one after the one it is `based_on`."""
        self.versions(name)
        with self._writing(name) as history:
            history.delete(with_experiments=with_experiments, based_on=based_on)

    @operation("experiment")
    def add_traces(self, name: str, where: str | None, *, limit: int | None = None) -> Addition:
        """Add an example for each trace that matches a filter, unless the dataset has it already."""
        if where is not None and not where.strip():  # as from a shell variable that is not set
            raise UsageError("the filter is empty; to add every trace, give the filter true")
        return self._add(name, parse_filter(where).without_own_projects(), limit)

    @operation("experiment")
    def add_trace_ids(self, name: str, trace_ids: Sequence[str]) -> Addition:
        """The same for traces that someone picked, whatever their project."""
        listed = ", ".join(literal(normal_id(id)) for id in trace_ids)
        return self._add(name, Filter(f"trace_id IN ({listed or 'NULL'})"), None)

    def _add(self, name: str, where: Filter, limit: int | None) -> Addition:
        from spanjudge.scheduler.stored_targets import stored_targets

        parts = stored_targets(self.workspace.reader, "trace", where, EXAMPLE_FIELDS, limit)
        examples = [example_of(target.record) for targets in parts for target in targets]
        by_id, sessions = {each.id: each for each in examples}, [each.get("session_id") for each in examples]
        for result in self.workspace.reader.rows(_RESULTS, [list(by_id), sessions]):
            by_id[result.pop("trace_id")].metadata.setdefault("original_results", []).append(result)
        usable = [ExampleRow.of(example) for example in examples if example.input]
        with self._writing(name) as history:
            rows, _ = self._storable(history, usable)
            done = history.change([history.latest.get(row.id, row) for row in rows], (), None)  # edits stay
        return replace(done, without_input=len(examples) - len(usable))

    @contextmanager
    def _writing(self, name: str) -> Iterator[DatasetHistory]:
        with closing(open_database(self.workspace.store.folder)) as database, database.transaction() as db:
            yield DatasetHistory(db, name)

    def _storable(self, history: DatasetHistory, examples: Sequence[ExampleRow]) -> tuple[list[ExampleRow], set[str]]:
        """Those of no erased trace, and the erased traces. An erasure has its tombstones by now, or has yet to look."""
        if len({row.id for row in examples}) < len(examples):
            raise UsageError("two of the examples have the same id")
        rows = history.with_sources(examples)
        trace_ids = [row.trace_id for row in rows if row.trace_id]
        erased = erased_among(history.db, trace_ids)
        erased.update(Tombstones(self.workspace.store.folder).traces_among(trace_ids))
        return [row for row in rows if row.trace_id not in erased], erased

    def _versions(self, condition: str, values: Sequence[object]) -> list[DatasetVersion]:
        with closing(open_database(self.workspace.store.folder)) as database:
            rows = database.rows(
                f"""SELECT dataset, version,
                           (SELECT count(*) FROM version_examples WHERE dataset = v.dataset AND version = v.version),
                           description, created_at
                    FROM versions v WHERE {condition} ORDER BY dataset, version DESC""",
                values,
            )
        return [
            DatasetVersion(name=name, version=version, examples=count, description=description, created_at=at)
            for name, version, count, description, at in rows
        ]


def _edited(history: DatasetHistory, edit: ExampleEdit) -> ExampleRow:
    old = history.latest[edit["id"]].example() if "id" in edit else Example(input=None, id=secrets.token_hex(6))
    if (new := replace(old, **edit)).input in (None, ""):
        raise UsageError("an example needs an input")
    return ExampleRow.of(new)
