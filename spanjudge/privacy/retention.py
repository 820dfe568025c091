"""Deletes rows that arrived longer ago than the folder's policy allows."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanjudge.privacy import expired_ids
from spanjudge.privacy.policy import Policy
from spanjudge.privacy.stores import Expiry, stores
from spanjudge.storage.damage import DamagedFile
from spanjudge.storage.folder import Folder
from spanjudge.storage.parquet import read_file
from spanjudge.storage.schema import TableName
from spanjudge.storage.tables import DataFile

# A file that has both old and young rows is rewritten only when its oldest is overdue by this share of the age.
OVERDUE_SHARE, MAX_OVERDUE_S = 0.1, 3_600
TELL_STORES_EVERY_S = 60  # when no row has expired, since a store may go by age alone

_ARRIVAL_US = pc.field("received_at").cast(pa.int64())


class Retention:
    """For the holder of the writer's lock, while it is not compacting."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._arrivals: dict[Path, dict[Path, tuple[int, int]]] = {}  # first and last, by table and file
        self._told_s = 0.0

    def apply(self, policy: Policy) -> bool:
        """Returns whether any row went."""
        folder, now = self._folder, self._folder.inbox.clock()
        if not (policy.spans_s or policy.annotations_s) or now < policy.held_until_s:
            return False
        gone = {name for name, age_s in policy.ages().items() if self._expire(name, age_s)}
        if gone or abs(now - self._told_s) > TELL_STORES_EVERY_S:
            next_seq = folder.inbox.progress().written_seq + 1  # read first, as spans are being written meanwhile
            oldest = min([next_seq, *(file.bounds["seq"][0] for file in folder.tables["spans"].files())])
            expiry = Expiry(
                spans_before_us=_ago_us(folder, policy.spans_s) if policy.spans_s else None,
                oldest_seq=oldest if policy.spans_s else None,
                results_before_us=_ago_us(folder, policy.annotations_s or 0) if "annotations" in gone else None,
            )
            for store in stores(folder):
                if store.expire:
                    store.expire(folder, expiry)
            self._told_s = now
        return bool(gone)

    def _expire(self, name: TableName, age_s: float) -> bool:
        table, cutoff_us = self._folder.tables[name], _ago_us(self._folder, age_s)
        overdue_us = _ago_us(self._folder, age_s + min(age_s * OVERDUE_SHARE, MAX_OVERDUE_S))
        files, known = table.files(), self._arrivals.get(table.path, {})
        arrivals = {file.path: known.get(file.path) or _arrivals_us(file) for file in files}
        self._arrivals[table.path] = arrivals
        whole = [file for file in files if arrivals[file.path][1] < cutoff_us]
        mixed = [file for file in files if arrivals[file.path][0] < overdue_us and arrivals[file.path][1] >= cutoff_us]
        if name == "spans" and (whole or mixed):
            expired_ids.remember(self._folder, _rows_before([*whole, *mixed], cutoff_us, expired_ids.COLUMNS))
        if whole:
            table.replace(whole, [], data_change=True)
        young = cutoff_us <= _ARRIVAL_US
        for file in mixed:
            table.replace([file], (rows.filter(young) for rows in read_file(file.path)), data_change=True)
        return bool(whole or mixed)


def overdue(folder: Folder, policy: Policy) -> dict[TableName, int]:
    """How many rows of each table the policy would delete now, where that is any."""
    with folder.reading():
        counts = {
            name: sum(len(rows) for rows in _rows_before(folder.tables[name].files(), _ago_us(folder, age_s), []))
            for name, age_s in policy.ages().items()
        }
    return {name: count for name, count in counts.items() if count}


def _rows_before(files: list[DataFile], cutoff_us: int, columns: list[str]) -> Iterator[pa.Table]:
    for file in files:
        with suppress(DamagedFile):  # it expires all the same
            for rows in read_file(file.path, ["received_at", *columns]):
                yield rows.filter(cutoff_us > _ARRIVAL_US)


def _ago_us(folder: Folder, age_s: float) -> int:
    return int((folder.inbox.clock() - age_s) * 1e6)


def _arrivals_us(file: DataFile) -> tuple[int, int]:
    """`seq` is never behind the time of arrival, but it stays ahead once the clock has been set back."""
    try:
        with pq.ParquetFile(file.path) as parquet:
            times = parquet.read(["received_at"], use_threads=False)["received_at"].cast(pa.int64())
    except (pa.ArrowException, OSError):  # a damaged file cannot be rewritten, but it can go whole
        return file.bounds["seq"][1], file.bounds["seq"][1]
    return pc.min(times).as_py(), pc.max(times).as_py()
