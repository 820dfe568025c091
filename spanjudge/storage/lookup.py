"""Finds the spans of traces or sessions without opening every file.

Ids are random, so no file's bounds rule one out. This keeps four bytes in memory for each distinct id of each file.
"""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, get_args
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from spanjudge.storage.reader import InFiles, Reader
from spanjudge.storage.tables import DataFile

Column = Literal["trace_id", "session_id"]
Hashes = dict[Path, np.ndarray]  # sorted, for each file

FILES_AT_ONCE = 100
SLOW_ROWS = 500_000  # learning so many would be felt in a search

_HASH = "(hash({}) >> 32)::UINTEGER"  # never stored, so DuckDB is free to change it


_learned: WeakKeyDictionary[Reader, dict[Column, Hashes]] = WeakKeyDictionary()
_learning = threading.Lock()


def find(reader: Reader, column: Column, ids: Sequence[str]) -> pa.Table:
    """The `seq` and `trace_id` of the spans that have one of these ids."""
    wanted = {"wanted": pa.table({"id": pa.array(ids, pa.string())})}
    hashes = reader.table(f"SELECT {_HASH.format('id')} FROM wanted ORDER BY 1", given=wanted)[0].to_numpy()
    learned = _learn(reader, column)

    def may_hold(file: DataFile) -> bool:
        own = learned.get(file.path)  # None for a file written just now
        return own is None or bool((own.take(own.searchsorted(hashes), mode="clip") == hashes).any())

    sql = f"SELECT seq, trace_id FROM span_rows WHERE {column} IN (FROM wanted)"
    return reader.table(sql, within={"spans": InFiles(may_hold)}, given=wanted)


def members(reader: Reader, unit: str, ids: Iterable[object]) -> list[int]:
    """The `seq` of every span of these traces or, if `unit` is "session", of these sessions."""
    trace_ids = [str(id) for id in ids]
    if unit == "session":
        trace_ids = find(reader, "session_id", trace_ids)["trace_id"].unique().to_pylist()
    return list(find(reader, "trace_id", trace_ids)["seq"].to_pylist())


def prepare(reader: Reader) -> None:
    """Learn now whatever would hold up the next search."""
    files = reader.folder.tables["spans"].files()
    for column in get_args(Column):
        known = _learned.get(reader, {}).get(column, {})
        if sum(file.rows for file in files if file.path not in known) >= SLOW_ROWS:
            _learn(reader, column)


def _learn(reader: Reader, column: Column) -> Hashes:
    """Read the files that are new since the last search, and forget those that are gone."""
    with _learning:
        known = _learned.setdefault(reader, {}).get(column, {})
        paths = [file.path for file in reader.folder.tables["spans"].files()]
        hashes = {path: known[path] for path in paths if path in known}
        new = [path for path in paths if path not in hashes]
        for start in range(0, len(new), FILES_AT_ONCE):
            hashes |= _read(reader, column, set(new[start : start + FILES_AT_ONCE]))
        _learned[reader][column] = hashes
        return hashes


def _read(reader: Reader, column: Column, paths: set[Path]) -> Hashes:
    distinct = f"SELECT DISTINCT filename, {_HASH.format(column)} AS hash FROM span_rows"
    sql = f"SELECT filename, list(hash) AS hashes FROM ({distinct}) GROUP BY filename"
    found = reader.table(sql, within={"spans": InFiles(lambda file: file.path in paths)})
    pairs = zip(found["filename"].to_pylist(), found["hashes"], strict=True)
    return {Path(name): np.sort(hashes.values.to_numpy()) for name, hashes in pairs}
