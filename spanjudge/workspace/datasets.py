"""Named lists of examples. A version's examples never change, except that erasing a trace takes its own with it."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from typing_extensions import TypedDict

from spanjudge.errors import UnknownName, UsageError
from spanjudge.experiments.database import erased_among, now, open_database, to_json
from spanjudge.experiments.datasets.from_traces import example_of
from spanjudge.experiments.datasets.versions import Addition, ExampleRow
from spanjudge.privacy.tombstones import Tombstones
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.views import literal
from spanjudge.text import normal_id
from spanjudge.workspace.operations import Service, operation

_RESULTS = """
    WITH wanted AS (SELECT unnest(?::TEXT[]) AS trace_id, unnest(?::TEXT[]) AS session_id),
         found AS (FROM results WHERE status = 'ok')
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
        raise UnknownName(f"the dataset {name!r:.80} has versions 1 to {len(versions)}, and no version {version}")

    @operation("read", catch_up=False)
    def examples(self, name: str, version: int, *, limit: int = -1, offset: int = 0) -> list[ExampleRow]:
        with closing(open_database(self.workspace.store.folder)) as database:
            rows = database.rows(
                """SELECT id, trace_id, content FROM version_examples WHERE dataset = ? AND version = ?
                   ORDER BY seq LIMIT ? OFFSET ?""",
                (name, version, limit, offset),
            )
        return [*map(ExampleRow._make, rows)]

    @operation("experiment", catch_up=False)
    def save(self, name: str, examples: Sequence[ExampleRow], description: str | None = None) -> SavedVersion:
        """Make these the whole of the dataset's next version. The same examples again give the same version."""
        with self._writing(examples) as (db, erased):
            rows = [row for row in examples if row.trace_id not in erased]
            version, latest = _latest(db, name)
            if not version or rows != latest:
                version = _next_version(db, name, description, remove=latest, add=rows)
            ((description,),) = db.execute(
                """UPDATE versions SET description = coalesce(?, description) WHERE dataset = ? AND version = ?
                   RETURNING description""",
                (description, name, version),
            )
        return SavedVersion(version, description, erased)

    @operation("experiment", catch_up=False)
    def extend(self, name: str, examples: Sequence[ExampleRow], *, replace: bool) -> Addition:
        """Make a version with these as well. With `replace`, one with a known id takes the place of the old."""
        with self._writing(examples) as (db, erased):
            rows = [row for row in examples if row.trace_id not in erased]
            version, latest = _latest(db, name)
            known = {row.id: row for row in latest}
            fresh = [row for row in rows if row.id not in known or (replace and known[row.id] != row)]
            outdated = [row for row in fresh if row.id in known]
            if fresh:
                version = _next_version(db, name, None, remove=outdated, add=fresh)
        return Addition(name, version, len(fresh) - len(outdated), len(outdated), len(rows) - len(fresh))

    @operation("experiment")
    def add_traces(self, name: str, where: str | None, *, limit: int | None = None) -> Addition:
        """Add an example for each trace that matches a filter, unless the dataset has it already."""
        return self._add(name, parse_filter(where).without_own_projects(), limit)

    @operation("experiment")
    def add_trace_ids(self, name: str, trace_ids: Sequence[str]) -> Addition:
        """The same for traces that someone picked, whatever their project."""
        listed = ", ".join(literal(normal_id(id)) for id in trace_ids)
        return self._add(name, Filter(f"trace_id IN ({listed or 'NULL'})"), None)

    def _add(self, name: str, where: Filter, limit: int | None) -> Addition:
        from spanjudge.scheduler.records import ALL_FIELDS
        from spanjudge.scheduler.stored_targets import stored_targets

        parts = stored_targets(self.workspace.reader, "trace", where, ALL_FIELDS - {"traces", "spans"}, limit)
        examples = [example_of(target.record) for targets in parts for target in targets]
        by_id, sessions = {each.id: each for each in examples}, [each.get("session_id") for each in examples]
        for result in self.workspace.reader.rows(_RESULTS, [list(by_id), sessions]):
            by_id[result.pop("trace_id")].metadata.setdefault("original_results", []).append(result)
        usable = [ExampleRow.of(example) for example in examples if example.input]
        return replace(self.extend(name, usable, replace=False), without_input=len(examples) - len(usable))

    @contextmanager
    def _writing(self, examples: Sequence[ExampleRow]) -> Iterator[tuple[sqlite3.Connection, set[str]]]:
        """A transaction, and the erased traces. An erasure has its tombstones by then, or has yet to look here."""
        if len({row.id for row in examples}) < len(examples):
            raise UsageError("two of the examples have the same id")
        folder, trace_ids = self.workspace.store.folder, [row.trace_id for row in examples if row.trace_id]
        with closing(open_database(folder)) as database, database.transaction() as db:
            yield db, erased_among(db, trace_ids).union(Tombstones(folder).traces_among(trace_ids))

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


def _latest(db: sqlite3.Connection, name: str) -> tuple[int, list[ExampleRow]]:
    """The latest version, which is 0 for a new dataset, and its examples."""
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"a dataset's name must be text that is not blank, not {name!r:.60}")
    (version,) = db.execute("SELECT max(version) FROM versions WHERE dataset = ?", (name,)).fetchone()
    current = "SELECT id, trace_id, content FROM examples WHERE dataset = ? AND removed IS NULL ORDER BY seq"
    return version or 0, [*map(ExampleRow._make, db.execute(current, (name,)))]


def _next_version(
    db: sqlite3.Connection, name: str, description: str | None, *, remove: list[ExampleRow], add: list[ExampleRow]
) -> int:
    previous = "SELECT version, description FROM versions WHERE dataset = ? ORDER BY version DESC"
    version, old_description = db.execute(previous, (name,)).fetchone() or (0, None)
    version += 1
    db.execute("INSERT INTO versions VALUES (?, ?, ?, ?)", (name, version, description or old_description, now()))
    db.execute(
        """UPDATE examples SET removed = ?
           WHERE dataset = ? AND removed IS NULL AND id IN (SELECT value FROM json_each(?))""",
        (version, name, to_json([row.id for row in remove])),
    )
    db.executemany(
        "INSERT INTO examples (dataset, added, id, trace_id, content) VALUES (?, ?, ?, ?, ?)",
        [(name, version, *row) for row in add],
    )
    return version
