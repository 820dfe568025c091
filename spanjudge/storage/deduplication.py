"""Drops rows that are stored already. Exporters resend whatever was not acknowledged in time."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.storage.damage import DamagedFile
from spanjudge.storage.parquet import read_file
from spanjudge.storage.tables import DataFile, Table

MAX_RUN = 4_000_000  # hashes in one sorted run, which bounds the time and memory of a merge

_MULTIPLIER, _HALF = pa.scalar(0x9E3779B97F4A7C15, pa.uint64()), pa.scalar(32, pa.uint64())


class Deduplicator:
    """Finds repeats in one table by the `key` columns, hex ids or hashes, however long ago the first was stored.

    It keeps a hash of each stored key in memory, 8 bytes a row, so only a real repeat makes it search the files.
    Most repeats have their old value in `time`, which tells where to look first.
    """

    def __init__(self, table: Table, key: list[str], time: str) -> None:
        self._table, self._key, self._time = table, key, time
        self.columns = list(dict.fromkeys(["seq", *key, time]))  # all that `unseen` reads
        self._runs: list[pa.Array] = []  # each one sorted
        self._learned_seq = -1

    def unseen(self, rows: pa.Table) -> pa.Table:
        files = self._table.files()
        self._learn(files)
        hashes = self._hashes(rows)
        suspects = rows.select([*self._key, self._time]).filter(self._is_known(hashes))
        if not suspects.num_rows and pc.count_distinct(hashes).as_py() == rows.num_rows:
            return rows
        firsts = rows.group_by(self._key, use_threads=False).aggregate([("seq", "min")])
        for stored in self._stored(suspects, files):
            firsts = firsts.join(stored, self._key, join_type="left anti", use_threads=False)
        return rows.filter(pc.is_in(rows["seq"], firsts["seq_min"]))

    def _learn(self, files: list[DataFile]) -> None:
        """Hash the rows that are new since the last call, whichever process wrote them."""
        if sum(map(len, self._runs)) > 2 * sum(file.rows for file in files):  # most have expired
            self._runs, self._learned_seq = [], -1
        new = [file for file in files if file.bounds["seq"][1] > self._learned_seq]
        pending: list[pa.Array] = []
        for file in new:
            for keys in self._read(file, ["seq", *self._key]):
                pending.append(self._hashes(keys.filter(pc.greater(keys["seq"], self._learned_seq))))
            if file is new[-1] or sum(map(len, pending)) >= MAX_RUN // 2:
                self._add_run(pending)
                pending = []
        self._learned_seq = max((file.bounds["seq"][1] for file in new), default=self._learned_seq)

    def _add_run(self, parts: list[pa.Array]) -> None:
        """Runs of like size are merged, so there are few, and each hash is sorted again only a few times."""
        size = sum(map(len, parts))
        while self._runs and len(self._runs[-1]) <= min(size, MAX_RUN - size):
            parts.append(self._runs.pop())
            size += len(parts[-1])
        if size:
            self._runs.append(pa.concat_arrays(parts).sort())

    def _is_known(self, hashes: pa.Array) -> pa.Array:
        known = pa.repeat(False, len(hashes))
        for run in self._runs:
            nearest = pc.min_element_wise(pc.search_sorted(run, hashes), pa.scalar(len(run) - 1, pa.uint64()))
            known = pc.or_(known, pc.equal(run.take(nearest), hashes))
        return known

    def _stored(self, suspects: pa.Table, files: list[DataFile]) -> Iterator[pa.Table]:
        """The stored keys among the suspects, some of which may have been deleted since they were hashed."""
        low, high = pc.min_max(suspects[self._time]).as_py().values()

        def likeliest_first(file: DataFile) -> tuple[bool, int]:
            earliest, latest = file.bounds[self._time]
            return latest < low or high < earliest, -file.bounds["seq"][1]

        for file in sorted(files, key=likeliest_first) if suspects.num_rows else ():
            for keys in self._read(file, self._key):
                if (alike := keys.filter(pc.is_in(keys[self._key[0]], suspects[self._key[0]]))).num_rows:
                    yield alike
                    suspects = suspects.join(alike, self._key, join_type="left anti", use_threads=False)
            if not suspects.num_rows:
                return

    def _read(self, file: DataFile, columns: list[str]) -> list[pa.Table]:
        try:
            return list(read_file(file.path, columns))
        except DamagedFile:  # its rows are lost, so they are welcome again
            return []

    def _hashes(self, rows: pa.Table) -> pa.Array:
        """Arrow has no hash function, so this mixes in each id's text, eight bytes at a time."""
        hashes = pa.repeat(pa.scalar(0, pa.uint64()), rows.num_rows)
        for column in self._key if rows.num_rows else ():
            ids = rows[column].combine_chunks()
            if pa.types.is_int64(ids.type):
                ids = ids.fill_null(0).view(pa.binary(width := 8))
            else:
                ids = ids.cast(pa.binary(width := len(ids[0].as_py())))
            words = pa.Array.from_buffers(
                pa.uint64(), len(ids) * width // 8, ids.buffers()[:2], offset=ids.offset * width // 8
            )
            by_row = pa.FixedSizeListArray.from_arrays(words, width // 8)
            for position in range(width // 8):
                hashes = pc.multiply(pc.bit_wise_xor(hashes, pc.list_element(by_row, position)), _MULTIPLIER)
                hashes = pc.bit_wise_xor(hashes, pc.shift_right(hashes, _HALF))
        return hashes
