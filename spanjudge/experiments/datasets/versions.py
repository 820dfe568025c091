"""Named lists of examples. A version's examples never change, except that erasing a trace takes its own with it."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spanjudge.errors import UsageError
from spanjudge.experiments.database import StoreLike, erased_among, now, open_database, open_store, to_json
from spanjudge.experiments.datasets.examples import FIELDS, Example, ExampleSource, Keys, read_examples
from spanjudge.experiments.display import frame

if TYPE_CHECKING:
    import pandas as pd

    from spanjudge.store import Store

_Stored = tuple[str, str | None, str]  # an example's id, trace id and content


@dataclass(frozen=True)
class Dataset:
    """One version of a dataset."""

    name: str
    version: int
    description: str | None
    examples: tuple[Example, ...] = field(repr=False)
    store: "Store" = field(repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __getitem__(self, position: int) -> Example:
        return self.examples[position]

    def rows(self) -> list[dict[str, Any]]:
        return [{name: example[name] for name in FIELDS} for example in self]

    def to_dataframe(self) -> "pd.DataFrame":
        return frame(self.rows())


@dataclass(frozen=True)
class Addition:
    """What adding to a dataset did. With nothing added or changed, `version` is the one there already was."""

    dataset: str
    version: int
    added: int
    changed: int
    unchanged: int
    without_input: int = 0  # traces that were left out


def create_dataset(
    name: str,
    examples: ExampleSource,
    *,
    description: str | None = None,
    input_keys: Keys = None,
    expected_keys: Keys = None,
    store: StoreLike = None,
) -> Dataset:
    """Store examples from a list, a DataFrame or a file as the whole of the dataset's next version.

    The same examples again give the same version, so a script can do this each time that it runs.
    """
    read = read_examples(examples, input_keys=input_keys, expected_keys=expected_keys)
    return _save(name, read, description, open_store(store))


def stored_in(store: "Store", examples: "Dataset | Sequence[Example]") -> Dataset:
    """The examples as a dataset of this store, so that an experiment can name what it ran on."""
    if isinstance(examples, Dataset) and examples.store.folder.path == store.folder.path:
        return examples
    digest = hashlib.blake2b(to_json([example.id for example in examples]).encode(), digest_size=4).hexdigest()
    return _save(f"inline-{digest}", list(examples), None, store)


def _save(name: str, examples: Sequence[Example], description: str | None, store: "Store") -> Dataset:
    with closing(open_database(store)) as database, database.transaction() as db:
        examples = _not_erased(db, store, examples)
        rows = [_stored(example) for example in examples]
        version, latest = _latest(db, name)
        if not version or rows != latest:
            version = _next_version(db, name, description, remove=latest, add=rows)
        ((description,),) = db.execute(
            """UPDATE versions SET description = coalesce(?, description) WHERE dataset = ? AND version = ?
               RETURNING description""",
            (description, name, version),
        )
    return Dataset(name, version, description, tuple(examples), store)


def add_examples(
    name: str, examples: ExampleSource, *, input_keys: Keys = None, expected_keys: Keys = None, store: StoreLike = None
) -> Addition:
    """Make a version with these examples as well, and the dataset if need be. One with a known id replaces the old."""
    read = read_examples(examples, input_keys=input_keys, expected_keys=expected_keys)
    return extend_dataset(name, read, open_store(store), replace=True)


def extend_dataset(name: str, examples: Sequence[Example], store: "Store", *, replace: bool) -> Addition:
    with closing(open_database(store)) as database, database.transaction() as db:
        rows = [_stored(example) for example in _not_erased(db, store, examples)]
        version, latest = _latest(db, name)
        known = {row[0]: row for row in latest}
        fresh = [row for row in rows if row[0] not in known or (replace and known[row[0]] != row)]
        outdated = [row for row in fresh if row[0] in known]
        if fresh:
            version = _next_version(db, name, None, remove=outdated, add=fresh)
    return Addition(name, version, len(fresh) - len(outdated), len(outdated), len(rows) - len(fresh))


def get_dataset(name: str, version: int | None = None, *, store: StoreLike = None) -> Dataset:
    """A version of a dataset; by default the latest."""
    store = open_store(store)
    versions = {each["version"]: each for each in list_versions(store, name)}
    version = max(versions) if version is None else version
    if version not in versions:
        raise UsageError(f"the dataset {name!r} has versions 1 to {max(versions)}, and no version {version}")
    return Dataset(name, version, versions[version]["description"], tuple(list_examples(store, name, version)), store)


def list_datasets(store: "Store") -> list[dict[str, Any]]:
    """The latest version of each dataset: `name, version, examples, description, created_at`."""
    return _versions(store, "version = (SELECT max(version) FROM versions WHERE dataset = v.dataset)", ())


def list_versions(store: "Store", name: str) -> list[dict[str, Any]]:
    """Every version of one dataset, newest first, in the form of `list_datasets`."""
    if versions := _versions(store, "dataset = ?", (name,)):
        return versions
    known = ", ".join(each["name"] for each in list_datasets(store)) or "none"
    raise UsageError(f"there is no dataset {name!r} in {store.folder.path}; it has {known:.300}")


def list_examples(store: "Store", name: str, version: int, *, limit: int = -1, offset: int = 0) -> list[Example]:
    with closing(open_database(store)) as database:
        rows = database.rows(
            """SELECT id, trace_id, content FROM version_examples WHERE dataset = ? AND version = ?
               ORDER BY seq LIMIT ? OFFSET ?""",
            (name, version, limit, offset),
        )
    return [Example(id=id, trace_id=trace_id, **json.loads(content)) for id, trace_id, content in rows]


def _versions(store: "Store", condition: str, values: Sequence[object]) -> list[dict[str, Any]]:
    with closing(open_database(store)) as database:
        rows = database.rows(
            f"""SELECT dataset, version,
                       (SELECT count(*) FROM version_examples WHERE dataset = v.dataset AND version = v.version),
                       description, created_at
                FROM versions v WHERE {condition} ORDER BY dataset, version DESC""",
            values,
        )
    return [dict(zip(("name", "version", "examples", "description", "created_at"), row, strict=True)) for row in rows]


def _not_erased(db: sqlite3.Connection, store: "Store", examples: Sequence[Example]) -> list[Example]:
    """Ask within the transaction that writes them: an erasure has its tombstones by then, or has yet to look here."""
    from spanjudge.privacy.tombstones import Tombstones

    trace_ids = [example.trace_id for example in examples if example.trace_id]
    erased = erased_among(db, trace_ids).union(Tombstones(store.folder).traces_among(trace_ids))
    return [example for example in examples if example.trace_id not in erased]


def _stored(example: Example) -> _Stored:
    given, expected, metadata = map(to_json, (example.input, example.expected, example.metadata))
    return example.id, example.trace_id, f'{{"input":{given},"expected":{expected},"metadata":{metadata}}}'


def _latest(db: sqlite3.Connection, name: str) -> tuple[int, list[_Stored]]:
    """The latest version, which is 0 for a new dataset, and its examples."""
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"a dataset's name must be text that is not blank, not {name!r:.60}")
    (version,) = db.execute("SELECT max(version) FROM versions WHERE dataset = ?", (name,)).fetchone()
    current = "SELECT id, trace_id, content FROM examples WHERE dataset = ? AND removed IS NULL ORDER BY seq"
    return version or 0, db.execute(current, (name,)).fetchall()


def _next_version(
    db: sqlite3.Connection, name: str, description: str | None, *, remove: list[_Stored], add: list[_Stored]
) -> int:
    previous = "SELECT version, description FROM versions WHERE dataset = ? ORDER BY version DESC"
    version, old_description = db.execute(previous, (name,)).fetchone() or (0, None)
    version += 1
    db.execute("INSERT INTO versions VALUES (?, ?, ?, ?)", (name, version, description or old_description, now()))
    db.execute(
        """UPDATE examples SET removed = ?
           WHERE dataset = ? AND removed IS NULL AND id IN (SELECT value FROM json_each(?))""",
        (version, name, to_json([row[0] for row in remove])),
    )
    db.executemany(
        "INSERT INTO examples (dataset, added, id, trace_id, content) VALUES (?, ?, ?, ?, ?)",
        [(name, version, *row) for row in add],
    )
    return version
