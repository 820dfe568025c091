"""`experiments.db` in the data folder: datasets, and the experiments made on them."""

import json
import os
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from spanjudge.storage.sqlite import Database

if TYPE_CHECKING:
    from spanjudge.store import Store

# A data folder: open, by its path, or the default one.
StoreLike: TypeAlias = "Store | str | os.PathLike[str] | None"

FILE_NAME = "experiments.db"

# A version's examples are the rows with `added <= version < removed`, so that adding to a dataset copies nothing.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS versions (
        dataset TEXT, version INTEGER, description TEXT, created_at TEXT, PRIMARY KEY (dataset, version));
    CREATE TABLE IF NOT EXISTS examples (
        seq INTEGER PRIMARY KEY, dataset TEXT, added INTEGER, removed INTEGER,
        id TEXT, trace_id TEXT, content TEXT);
    CREATE INDEX IF NOT EXISTS examples_by_dataset ON examples (dataset);
    CREATE VIEW IF NOT EXISTS version_examples AS
        SELECT version, examples.* FROM versions JOIN examples USING (dataset)
        WHERE added <= version AND (removed IS NULL OR version < removed);
    CREATE TABLE IF NOT EXISTS experiments (
        seq INTEGER PRIMARY KEY, id TEXT UNIQUE, name TEXT, dataset TEXT, version INTEGER, repetitions INTEGER,
        description TEXT, metadata TEXT, evaluators TEXT, verdict TEXT, created_at TEXT);
    CREATE TABLE IF NOT EXISTS runs (
        experiment TEXT, example TEXT, repetition INTEGER, output TEXT, error TEXT, duration_ms REAL, trace_id TEXT,
        results TEXT, PRIMARY KEY (experiment, example, repetition));
"""


def open_store(store: StoreLike) -> "Store":
    from spanjudge.store import Store

    return store if isinstance(store, Store) else Store(store)


def open_database(store: "Store") -> Database:
    return Database(store.folder.path / FILE_NAME, _SCHEMA)


def to_json(value: object) -> str:
    """Any value as JSON text. Models, dataclasses and arrays become plain data; any other object, its text."""
    try:
        return _encode(value).decode()
    except UnicodeEncodeError:  # half an emoji, which only an escape can hold
        return json.dumps(value, default=_plain, skipkeys=True)
    except (TypeError, ValueError, RecursionError):  # keys that JSON lacks, or a value that holds itself
        return json.dumps(repr(value))


def _plain(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = msgspec.json.Encoder(enc_hook=_plain, order="deterministic").encode
