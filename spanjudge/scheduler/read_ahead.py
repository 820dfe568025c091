"""Reads many batches of units at once, where they are wanted in an order that scatters each batch all over the store.

Reading one row decodes its whole page, so such a batch costs nearly as much as a scan.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spanjudge.scheduler.annotated import around_results
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.targets import SPANS_AT_ONCE, StoredUnits, TooManySpans
from spanjudge.storage.history import read_history
from spanjudge.storage.reader import Reader
from spanjudge.storage.schema import TableName
from spanjudge.storage.tables import DataFile
from spanjudge.storage.within import Among, Between, InFiles, Within

ROOM = 0.8  # of the most spans that a read may have, since the next units may be larger than the last

Read = Callable[[Sequence[Key]], StoredUnits]


class Part(NamedTuple):
    """The units to take from some rows, and their spans."""

    stored: StoredUnits
    keys: Collection[Key]
    seqs: Sequence[int]


def whole(keys: Sequence[Key], read: Read) -> Part:
    stored = read(keys)
    return Part(stored, keys, stored.seqs)


class ReadAhead:
    """For the evaluators of one `Loader`, which ask for the keys of `order` in turn. It holds one read for each."""

    def __init__(self, reader: Reader, order: pa.ChunkedArray) -> None:
        self._reader, self._order = reader, order
        self._held: dict[str, _Ahead] = {}  # by the evaluator that last used it
        self._most_units = 0  # until a first batch has shown their size
        self._ceiling = SPANS_AT_ONCE
        self._lock = threading.Lock()

    def parts(self, evaluator: MonitorEvaluator, keys: Sequence[Key], read: Read) -> list[Part]:
        """These units as they are stored now."""
        with self._lock:
            ahead = next((each for each in self._held.values() if each.keys.issuperset(keys)), None)
            self._held.pop(evaluator.name, None)
            changed = ahead.changed(keys) if ahead else keys
            if ahead is None or len(changed) > len(keys) / 2:
                ahead = None  # its memory is needed
                ahead, changed = self._read_from(evaluator, keys, read), []
            if ahead is None:
                part = whole(keys, read)
                self._fit(len(keys), part.stored)
                return [part]
            self._held[evaluator.name] = ahead
        as_read = ahead.part(set(keys).difference(changed))
        return [as_read, whole(changed, read)] if changed else [as_read]

    def _read_from(self, evaluator: MonitorEvaluator, keys: Sequence[Key], read: Read) -> "_Ahead | None":
        """As many batches as fit, starting with this one, if that is more than one."""
        while (count := self._most_units // len(keys) * len(keys)) > len(keys):
            start = self._order.index(keys[0]).as_py()
            if len(many := self._order[start : start + count].to_pylist()) <= len(keys):
                break
            try:
                ahead = _Ahead(self._reader, evaluator, many, read)
            except TooManySpans:
                self._most_units = self._ceiling = len(many) // 2
            else:
                self._fit(len(many), ahead.stored)
                return ahead
        return None

    def _fit(self, units: int, stored: StoredUnits) -> None:
        self._most_units = min(int(ROOM * SPANS_AT_ONCE * units / max(len(stored.seqs), units)), self._ceiling)


class _Ahead:
    """Units that were read before their turn. Files never change, so those that come and go tell which units did."""

    def __init__(self, reader: Reader, evaluator: MonitorEvaluator, keys: Sequence[Key], read: Read) -> None:
        self._reader, self._evaluator, self.keys = reader, evaluator, set(keys)
        self._files, self._versions = self._files_now(), self._versions_now()
        self._written_seq = reader.folder.inbox.progress().written_seq
        self._changed: set[Key] = set()
        self.stored = read(keys)
        seqs, self._trace_ids, self._owners = self.stored.owners()
        self._seqs = np.array(seqs, np.int64)

    def part(self, keys: set[Key]) -> Part:
        return Part(self.stored, keys, list(compress(self._seqs.tolist(), map(keys.__contains__, self._owners))))

    def changed(self, keys: Sequence[Key]) -> list[Key]:
        """Those that may have gained or lost a span, a log record or a result that the filter reads."""
        if self._versions_now() != self._versions:
            return list(keys)
        files, written_seq = self._files_now(), self._reader.folder.inbox.progress().written_seq
        touched = self._with_new_results(Between(self._written_seq + 1, written_seq))
        for file in self._files["spans"] - files["spans"]:
            low, high = file.bounds["seq"]
            touched |= (low <= self._seqs) & (self._seqs <= high)
        if files != self._files:
            ids = self._ids_in_new_files()
            self._changed |= self.keys & ids
            touched |= np.fromiter(map(ids.__contains__, self._trace_ids), bool, len(touched))
        self._changed.update(self._owners[place] for place in np.flatnonzero(touched).tolist())
        self._files, self._written_seq = files, written_seq
        return [key for key in keys if key in self._changed]

    def _with_new_results(self, rows: Between) -> np.ndarray:
        """For each span, whether its trace has one."""
        around = around_results(self._reader, rows, self._evaluator.filter.results, sessions=False)
        spans = around and around["spans"]
        return np.isin(self._seqs, spans.values if isinstance(spans, Among) else [])

    def _ids_in_new_files(self) -> set[Key]:
        """Of the traces and sessions that are held."""
        known = self._files["spans"] | self._files["logs"]
        within: Within = dict.fromkeys(self._files, InFiles(lambda file: file not in known))
        held = pa.table({"id": pa.array(map(str, self.keys.union(self._trace_ids)), pa.string())})
        sql = """SELECT id FROM (SELECT unnest([trace_id, session_id]) AS id FROM span_rows
                                 UNION SELECT trace_id FROM log_rows) WHERE id IN (FROM held)"""
        return set(self._reader.table(sql, within=within, given={"held": held})["id"].to_pylist())

    def _files_now(self) -> dict[TableName, set[DataFile]]:
        tables = self._reader.folder.tables
        return {"spans": set(tables["spans"].files()), "logs": set(tables["logs"].files())}

    def _versions_now(self) -> list[object]:
        newest = read_history(self._reader.folder.path).newest()
        return [newest.get(name) for name in self._evaluator.filter.results]
