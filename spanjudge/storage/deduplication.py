"""Drops rows that are stored already. Exporters resend whatever was not acknowledged in time."""

import itertools

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.storage.damage import DamagedFile
from spanjudge.storage.parquet import read_file
from spanjudge.storage.tables import DataFile, Table

# A resent row has its old time, which narrows the search to a few files. One that was stamped afresh is still found
# among the newest rows.
RECENT_ROWS = 50_000


class Deduplicator:
    """Finds repeats in one table by the `key` columns, given that a repeat has the same value in `time`."""

    def __init__(self, table: Table, key: list[str], time: str) -> None:
        self._table, self._key, self._time = table, key, time
        self._recent: dict[str, pa.Table] = {}  # the keys in the newest files, which never change

    def unseen(self, rows: pa.Table) -> pa.Table:
        files = self._table.files()
        self._remember_newest(files)
        times = rows[self._time].combine_chunks().sort()
        stored = [self._sharing_ids(pa.concat_tables(self._recent.values()), rows)] if self._recent else []
        lows, highs = (pa.array([file.bounds[self._time][end] for file in files], pa.int64()) for end in (0, 1))
        overlaps = pc.less(pc.search_sorted(times, lows), pc.search_sorted(times, highs, "right"))
        overlapping = itertools.compress(files, overlaps.to_pylist())
        for file in self._sharing_a_time([file for file in overlapping if file.path.name not in self._recent], times):
            stored.append(self._sharing_ids(self._read(file), rows))
        if not any(stored) and pc.count_distinct(rows[self._key[0]]).as_py() == rows.num_rows:
            return rows
        firsts = rows.group_by(self._key, use_threads=False).aggregate([("seq", "min")])
        if stored:
            firsts = firsts.join(pa.concat_tables(stored), self._key, join_type="left anti", use_threads=False)
        return rows.filter(pc.is_in(rows["seq"], firsts["seq_min"]))

    def _remember_newest(self, files: list[DataFile]) -> None:
        since, count = 0, 0
        for file in reversed(files):
            if count >= RECENT_ROWS:
                break
            since, count = file.bounds["seq"][0], count + file.rows
        # A merge passes over larger files, so one that begins earlier may hold the newest rows.
        newest = [file for file in files if file.bounds["seq"][1] >= since]
        self._recent = {file.path.name: self._recent.get(file.path.name) or self._read(file) for file in newest}

    def _read(self, file: DataFile) -> pa.Table:
        try:
            return pa.concat_tables(read_file(file.path, self._key))
        except DamagedFile:  # its rows are lost, so they are welcome again
            return self._table.schema.empty_table().select(self._key)

    def _sharing_a_time(self, files: list[DataFile], times: pa.Array) -> list[DataFile]:
        """Senders that run side by side overlap in time, but seldom to the nanosecond, and times are quick to read.

        It is one call for all files, since after each call this thread waits for the decoding one to yield.
        """
        if not files:
            return []
        from pyarrow import dataset

        try:
            stored = dataset.dataset([str(file.path) for file in files], self._table.schema)
            found = stored.to_table(["__filename"], pc.field(self._time).isin(times), use_threads=False)[0]
        except (OSError, pa.ArrowException):  # reading them one by one finds which is damaged
            return files
        sharing = set(found.unique().to_pylist())
        return [file for file in files if str(file.path) in sharing]

    def _sharing_ids(self, keys: pa.Table, rows: pa.Table) -> pa.Table:
        """Nearly always nothing, and much quicker to find than a join."""
        return keys.filter(pc.is_in(keys[self._key[0]], rows[self._key[0]]))
