"""Drops rows that are stored already. Exporters resend whatever was not acknowledged in time."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.storage.damage import DamagedFile
from spanjudge.storage.parquet import read_file
from spanjudge.storage.tables import DataFile, Table

# A resent row has its old time, which narrows the search to a few files. One that was stamped afresh is still found
# among the newest rows.
RECENT_ROWS = 50_000


def overlap(ordered: np.ndarray, others: np.ndarray) -> bool:
    """Whether a sorted array, which is not empty, has any of the other values."""
    return bool((ordered.take(ordered.searchsorted(others), mode="clip") == others).any())


class Repeats:
    """Finds repeats in one table by the `key` columns, given that a repeat has the same value in `time`."""

    def __init__(self, table: Table, key: list[str], time: str) -> None:
        self._table, self._key, self._time = table, key, time
        self._recent: dict[str, pa.Table] = {}  # the keys in the newest files, which never change

    def unseen(self, rows: pa.Table) -> pa.Table:
        files = self._table.files()
        self._remember_newest(files)
        times = np.sort(rows[self._time].to_numpy())
        stored = [self._sharing_ids(pa.concat_tables(self._recent.values()), rows)] if self._recent else []
        lows, highs = np.array([file.bounds[self._time] for file in files], np.int64).reshape(-1, 2).T
        for file in itertools.compress(files, times.searchsorted(lows) < times.searchsorted(highs, "right")):
            if file.path.name not in self._recent and self._shares_a_time(file, times):
                stored.append(self._sharing_ids(self._read(file, self._key), rows))
        if not any(stored) and pc.count_distinct(rows[self._key[0]]).as_py() == rows.num_rows:
            return rows
        firsts = rows.group_by(self._key, use_threads=False).aggregate([("seq", "min")])
        if stored:
            firsts = firsts.join(pa.concat_tables(stored), self._key, join_type="left anti", use_threads=False)
        return rows.filter(pc.is_in(rows["seq"], firsts["seq_min"]))

    def _remember_newest(self, files: list[DataFile]) -> None:
        recent, count = {}, 0
        for file in reversed(files):
            if count >= RECENT_ROWS:
                break
            recent[file.path.name] = self._recent.get(file.path.name) or self._read(file, self._key)
            count += file.rows
        self._recent = recent

    def _read(self, file: DataFile, columns: list[str]) -> pa.Table:
        try:
            return pa.concat_tables(read_file(file.path, columns))
        except DamagedFile:  # its rows are lost, so they are welcome again
            return self._table.schema.empty_table().select(columns)

    def _shares_a_time(self, file: DataFile, times: np.ndarray) -> bool:
        """Senders that run side by side overlap in time, but seldom to the nanosecond, and times are quick to read."""
        return overlap(times, self._read(file, [self._time])[0].to_numpy())

    def _sharing_ids(self, keys: pa.Table, rows: pa.Table) -> pa.Table:
        """Nearly always nothing, and much quicker to find than a join."""
        return keys.filter(pc.is_in(keys[self._key[0]], rows[self._key[0]]))
