"""Which spans only repeat the usage of others below them, for totals over many traces.

Finding them takes several passes over the spans. So a reader keeps their `seq`s, and looks again only at the traces
that have a span in a new file.
"""

import threading
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader
from spanjudge.storage.tables import DataFile
from spanjudge.storage.views import HAS_USAGE, USAGE_COUNTS
from spanjudge.storage.within import Among, Between, InFiles

MAX_CHANGED_SPANS = 200_000  # for more, starting anew is as quick


@dataclass(frozen=True)
class Counted:
    """The spans whose usage counts, as in the `traces` view, among those up to the `seq` `until`."""

    until: int
    repeats: np.ndarray

    @property
    def sql(self) -> str:
        """A condition on a span with usage. Its query needs `given`."""
        return f"seq <= {self.until:d}" + (" AND seq NOT IN (FROM repeats)" if len(self.repeats) else "")

    @property
    def given(self) -> dict[str, pa.Table]:
        return {"repeats": pa.table({"seq": self.repeats})}


@dataclass(frozen=True)
class _Known:
    counted: Counted
    paths: frozenset[Path]
    rows: int
    newest: int


_known: WeakKeyDictionary[Reader, _Known] = WeakKeyDictionary()
_learning = threading.Lock()


def counted_usage(reader: Reader, until: int | None = None) -> Counted:
    """As of now, or as it was when the spans reached this `seq`."""
    with _learning:
        files = reader.folder.tables["spans"].files()
        newest = max((file.bounds["seq"][1] for file in files), default=0)
        until = newest if until is None else min(until, newest)
        repeats = _updated(reader, _known[reader], files, until) if reader in _known else None
        counted = Counted(until, _repeats(reader, Between(0, until)) if repeats is None else repeats)
        paths, rows = frozenset(file.path for file in files), sum(file.rows for file in files)
        _known[reader] = _Known(counted, paths, rows, newest)
        return counted


def _updated(reader: Reader, known: _Known, files: list[DataFile], until: int) -> np.ndarray | None:
    """None if too much has changed, or if spans are gone: those that remain of their traces may count now."""
    low, high = sorted((until, known.counted.until))
    changed = {
        file.path: file.rows
        for file in files
        if file.path not in known.paths or (low < high and Between(low + 1, high).touches(file))
    }
    gained = sum(file.rows for file in files) - known.rows
    if not changed:
        return None if gained else known.counted.repeats
    if sum(changed.values()) > MAX_CHANGED_SPANS:
        return None
    spans = reader.table(
        "SELECT trace_id, seq FROM span_rows", within={"spans": InFiles(lambda file: file.path in changed)}
    )
    if spans.num_rows != sum(changed.values()) or (spans["seq"].to_numpy() > known.newest).sum() != gained:
        return None
    seqs = members(reader, "trace", spans["trace_id"].unique().to_pylist())
    found = _repeats(reader, Among([seq for seq in seqs if seq <= until]))
    return np.concatenate([known.counted.repeats[~np.isin(known.counted.repeats, seqs)], found])


def _repeats(reader: Reader, spans: Between | Among) -> np.ndarray:
    # Only a span with children can be one, and in many stores none of those has usage. Numbers join faster than text.
    with_usage = f"SELECT hash(span_id) FROM span_rows WHERE {HAS_USAGE}"
    any_parent = f"SELECT 1 FROM span_rows WHERE hash(parent_id) IN ({with_usage}) LIMIT 1"
    if not reader.rows(any_parent, within={"spans": spans}):
        return np.empty(0, np.int64)
    sql = f"""SELECT seq FROM span_rows JOIN usage_repeats r USING (trace_id, span_id)
              WHERE {HAS_USAGE} AND ({USAGE_COUNTS}) IS NOT true"""
    return np.asarray(reader.table(sql, within={"spans": spans})["seq"].to_numpy())
