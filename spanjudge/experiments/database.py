"""`experiments.db` in the data folder: datasets, and the experiments made on them."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
from pydantic import AfterValidator

from spanjudge.storage import layout
from spanjudge.storage.sqlite import Database
from spanjudge.text import jsonable, well_formed

if TYPE_CHECKING:
    from spanjudge.storage.folder import Folder
    from spanjudge.store import Store

# A data folder or a server: open, by its path or address, or the default one.
StoreLike: TypeAlias = "Store | str | os.PathLike[str] | None"


# A version's examples are the rows with `added <= version < removed`, so that adding to a dataset copies nothing.
# An edited example is a new row, which `places` puts where the old one stood.
# `retired` has the last version under each name that was given up, so that no version number is used twice.
# `task_traces` has the trace of every attempt on an example that came from a trace, its `source`, for erasure.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS versions (
        dataset TEXT, version INTEGER, description TEXT, created_at TEXT, PRIMARY KEY (dataset, version));
    CREATE TABLE IF NOT EXISTS retired (dataset TEXT PRIMARY KEY, version INTEGER);
    CREATE TABLE IF NOT EXISTS examples (
        seq INTEGER PRIMARY KEY, dataset TEXT, added INTEGER, removed INTEGER,
        id TEXT, trace_id TEXT, content TEXT);
    CREATE INDEX IF NOT EXISTS examples_by_dataset ON examples (dataset);
    CREATE TABLE IF NOT EXISTS places (seq INTEGER PRIMARY KEY, place INTEGER);
    CREATE TRIGGER IF NOT EXISTS free_place AFTER DELETE ON examples BEGIN DELETE FROM places WHERE seq = old.seq; END;
    CREATE VIEW IF NOT EXISTS version_examples AS
        SELECT version, examples.* FROM versions JOIN examples USING (dataset)
        WHERE added <= version AND (removed IS NULL OR version < removed);
    CREATE TABLE IF NOT EXISTS experiments (
        seq INTEGER PRIMARY KEY, id TEXT UNIQUE, name TEXT, dataset TEXT, version INTEGER, repetitions INTEGER,
        description TEXT, metadata TEXT, evaluators TEXT, verdict TEXT, is_baseline INTEGER, created_at TEXT);
    CREATE TABLE IF NOT EXISTS runs (
        experiment TEXT, example TEXT, repetition INTEGER, output TEXT, error TEXT, duration_ms REAL, trace_id TEXT,
        results TEXT, PRIMARY KEY (experiment, example, repetition));
    CREATE TABLE IF NOT EXISTS task_traces (source TEXT, trace_id TEXT, PRIMARY KEY (source, trace_id));
    CREATE TABLE IF NOT EXISTS erased (trace_id TEXT PRIMARY KEY);
"""
# Format 1 marked every run that passed, and only the last of them was the baseline.
_UPGRADE = """UPDATE experiments SET is_baseline = 0
              WHERE seq NOT IN (SELECT max(seq) FROM experiments WHERE is_baseline GROUP BY name)"""
_ENCODER = msgspec.json.Encoder(enc_hook=jsonable)
_SORTING = msgspec.json.Encoder(enc_hook=jsonable, order="deterministic")


def open_store(store: StoreLike) -> "Store":
    from spanjudge.store import Store

    return store if isinstance(store, Store) else Store(store)


def open_database(folder: "Folder") -> Database:
    return Database(folder.path / layout.EXPERIMENTS, _SCHEMA, upgrade=_UPGRADE)


def erased_among(db: sqlite3.Connection, trace_ids: Iterable[str | None]) -> set[str]:
    """Which of these traces were erased. What was made from them may still be in memory, and must not come back."""
    query = "SELECT trace_id FROM erased WHERE trace_id IN (SELECT value FROM json_each(?))"
    return {trace_id for (trace_id,) in db.execute(query, (to_json(list(filter(None, trace_ids))),))}


def read_back(read: Callable[[Any], object]) -> AfterValidator:
    """Annotates stored JSON text, so that a client cannot store what no one could then load."""

    def check(text: str) -> str:
        try:
            read(json.loads(text))
        except (TypeError, AttributeError, RecursionError):
            raise ValueError("this JSON does not have the form that is stored") from None
        return text

    return AfterValidator(check)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def to_json(value: object, *, sort_keys: bool = False) -> str:
    """Any value as JSON text. Models, dataclasses and arrays become plain data; any other object, its text."""
    if hasattr(type(value), "__dataclass_fields__"):  # An agent's response keeps its inner state in private fields.
        value = {name: each for name, each in jsonable(value).items() if not name.startswith("_")}
    try:
        return (_SORTING if sort_keys else _ENCODER).encode(value).decode()
    except (TypeError, ValueError, RecursionError):
        pass
    try:  # slower, but it can mend half an emoji and takes keys of mixed types
        return well_formed(json.dumps(value, default=jsonable, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError):
        return json.dumps(repr(value))
