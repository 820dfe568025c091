"""The register of everything that a data folder holds.

To add a store, declare `STORES = [DataStore(...)]` in a module of the package that owns it, and list that module here.
The modules are named, not imported, because any writer must find them all, whatever its process has loaded.
"""

import importlib
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa

from spanjudge.errors import StorageUnavailable
from spanjudge.privacy.tombstones import Erased
from spanjudge.storage.folder import Folder
from spanjudge.storage.sqlite import Database

# A backup and an erasure both go in this order. Each store comes before those that it points into, so that no copy is
# ahead of the rows that it refers to, and an erasure that is cut short can still find what is left.
DERIVED = (
    "spanjudge.scheduler.state.forget",
    "spanjudge.scheduler.spending.forget",
    "spanjudge.analysis.topics.forget",
    "spanjudge.alerts.forget",
    "spanjudge.experiments.forget",
)
SOURCES = (
    "spanjudge.collector.forget",
    "spanjudge.privacy.tables",
    "spanjudge.privacy.expired_ids",
    "spanjudge.privacy.settings",
)

SHRINK_WITHIN_S = 5

# The ids that a filter asks for, by column. Only a store that can be searched but not listed needs them.
Named = Mapping[str, Collection[str]]


@dataclass(frozen=True)
class Expiry:
    """What retention has removed from the tables. A field is None if the config sets no such age."""

    spans_before_us: int | None  # what is made from spans, and is older than this time, should go too
    oldest_seq: int | None  # no span before this `seq` is left
    results_before_us: int | None  # set only when results have just been removed


@dataclass(frozen=True, kw_only=True)
class DataStore:
    """A store's functions are called only if one of its files exists. Each must be safe to kill and to repeat."""

    # A SQLite file. A backup takes a snapshot of it, and an erasure ends by wiping its free pages and its log.
    database: str | None = None
    # Glob patterns for its other files, which a backup copies.
    files: tuple[str, ...] = ()
    # Removes all that was made from these traces and sessions, and may return more traces that must go with them.
    # The tombstones are set before it is called. None states that the store never holds anything from a trace.
    forget: Callable[[Folder, Erased], Collection[str] | None] | None
    # None states that it never expires.
    expire: Callable[[Folder, Expiry], None] | None
    # What it holds, as batches of `trace_id`, with `span_id` and `session_id` if it has them. An erasure finds a
    # trace through these once its spans are gone. Only a store that knows each row's user adds `user_id`.
    ids: Callable[[Folder, Named], Iterable[pa.Table]] | None = None
    # Replaces the plain copy into a backup's folder.
    back_up: Callable[[Folder, Path], None] | None = None
    # For each large table of its database that is kept by a random key, SQL that puts the rows in order of age.
    # A backup to a bucket then finds its old chunks of rows unchanged.
    order: Mapping[str, str] = field(default_factory=dict)

    def paths(self, folder: Path) -> Iterator[Path]:
        for pattern in filter(None, (self.database, *self.files)):
            yield from folder.glob(pattern)


def stores(folder: Folder, owners: Iterable[str] = DERIVED + SOURCES) -> Iterator[DataStore]:
    """The stores that the folder has."""
    for owner in owners:
        for store in importlib.import_module(owner).STORES:
            if any(store.paths(folder.path)):
                yield store


def copy_store(store: DataStore, folder: Folder, target: Path) -> None:
    (store.back_up or partial(_copy_files, store))(folder, target)


def _copy_files(store: DataStore, folder: Folder, target: Path) -> None:
    for path in store.paths(folder.path):
        copy = target / path.relative_to(folder.path)
        copy.parent.mkdir(mode=0o700, exist_ok=True)
        if path.name == store.database:
            with closing(Database(path, "")) as database:
                database.rows("PRAGMA query_only = OFF")  # in a read-only folder, which this leaves as it is
                database.rows("VACUUM INTO ?", (str(copy),))
        else:
            shutil.copy(path, copy)


def shrink_databases(folder: Folder) -> None:
    """Leave no trace of deleted rows in the free pages or the log of any of our SQLite files."""
    for name in filter(None, (store.database for store in stores(folder))):
        with closing(Database(folder.path / name, "", durable=True)) as database:
            shrink(database)


def shrink(database: Database) -> None:
    """SQLite does not wait for another process's checkpoint, and under ingest there are many."""
    deadline = time.monotonic() + SHRINK_WITHIN_S
    while True:
        try:
            return database.shrink()
        except StorageUnavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def id_batches(database: Database, sql: str) -> Iterator[pa.Table]:
    """A query's rows, as `DataStore.ids` gives them."""
    with database.scan(sql) as cursor:
        names = [column[0] for column in cursor.description]
        while rows := cursor.fetchmany(50_000):
            yield pa.table([pa.array(column, pa.string()) for column in zip(*rows, strict=True)], names)
