"""Finds the rows that have certain ids without opening every file.

Ids are random, so no file's bounds rule one out. This keeps four bytes in memory for each distinct id of each file.
"""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from spanjudge.storage.compaction import TIERS
from spanjudge.storage.query_views import ROWS
from spanjudge.storage.reader import Reader
from spanjudge.storage.schema import TableName
from spanjudge.storage.tables import DataFile
from spanjudge.storage.within import Among, InFiles


class Key(NamedTuple):
    table: TableName
    sql: str


SESSION_MARK = "session:"  # a session may be named after a trace

TRACE = Key("spans", "trace_id")
SESSION = Key("spans", "session_id")
# The largest thing that an annotation is known to be about. A result from outside may name only its span.
SUBJECT = Key("annotations", f"if(scope = 'session', '{SESSION_MARK}' || session_id, coalesce(trace_id, span_id))")

Hashes = dict[Path, np.ndarray]  # sorted, for each file

FILES_AT_ONCE = 100
SLOW_ROWS = 200_000  # learning so many would be felt in a search

_HASH = "(hash({}) >> 32)::UINTEGER"  # never stored, so DuckDB is free to change it

_learned: WeakKeyDictionary[Reader, dict[Key, Hashes]] = WeakKeyDictionary()
_learning = threading.Lock()


def find(reader: Reader, key: Key, ids: Sequence[str]) -> pa.Table:
    """The `seq` and `trace_id` of the rows that have one of these ids."""
    wanted = {"wanted": pa.table({"id": pa.array(ids, pa.string())})}
    hashes = reader.table(f"SELECT {_HASH.format('id')} FROM wanted ORDER BY 1", given=wanted)[0].to_numpy()
    learned = _learn(reader, key)

    def may_hold(file: DataFile) -> bool:
        own = learned.get(file.path)
        return own is None or bool((own.take(own.searchsorted(hashes), mode="clip") == hashes).any())

    sql = f"SELECT seq, trace_id FROM {ROWS[key.table]} WHERE {key.sql} IN (FROM wanted)"
    return reader.table(sql, within={key.table: InFiles(may_hold)}, given=wanted)


def members(reader: Reader, unit: str, ids: Iterable[object]) -> list[int]:
    """The `seq` of every span of these traces or, if `unit` is "session", of these sessions."""
    trace_ids = [str(id) for id in ids]
    if unit == "session":
        trace_ids = find(reader, SESSION, trace_ids)["trace_id"].unique().to_pylist()
    return list(find(reader, TRACE, trace_ids)["seq"].to_pylist())


def session_members(reader: Reader, seqs: Sequence[int]) -> list[int]:
    """The `seq` of every span of the sessions that these spans name."""
    named = reader.table("SELECT DISTINCT session_id FROM span_rows", within={"spans": Among(seqs)})
    return members(reader, "session", named["session_id"].drop_null().to_pylist())


def prepare(reader: Reader) -> None:
    """Learn now whatever would hold up the next search."""
    for key in (TRACE, SUBJECT, SESSION):
        known = _learned.get(reader, {}).get(key, {})
        if sum(file.rows for file in _lasting(reader, key) if file.path not in known) >= SLOW_ROWS:
            _learn(reader, key)


def _lasting(reader: Reader, key: Key) -> list[DataFile]:
    """The smallest files are merged too soon to be worth learning."""
    return [file for file in reader.folder.tables[key.table].files() if file.size >= TIERS[0].under_bytes]


def _learn(reader: Reader, key: Key) -> Hashes:
    """Read the files that are new since the last search, and forget those that are gone."""
    with _learning:
        known = _learned.setdefault(reader, {}).get(key, {})
        paths = [file.path for file in _lasting(reader, key)]
        hashes = {path: known[path] for path in paths if path in known}
        new = [path for path in paths if path not in hashes]
        for start in range(0, len(new), FILES_AT_ONCE):
            hashes |= _read(reader, key, set(new[start : start + FILES_AT_ONCE]))
        _learned[reader][key] = hashes
        return hashes


def _read(reader: Reader, key: Key, paths: set[Path]) -> Hashes:
    distinct = f"SELECT DISTINCT filename, {_HASH.format(key.sql)} AS hash FROM {ROWS[key.table]}"
    sql = f"SELECT filename, list(hash) AS hashes FROM ({distinct}) GROUP BY filename"
    found = reader.table(sql, within={key.table: InFiles(lambda file: file.path in paths)})
    pairs = zip(found["filename"].to_pylist(), found["hashes"], strict=True)
    return {Path(name): np.sort(hashes.values.to_numpy()) for name, hashes in pairs}
