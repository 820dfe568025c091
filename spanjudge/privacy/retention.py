"""Deletes rows that arrived longer ago than the folder's policy allows."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanjudge.privacy import derived
from spanjudge.privacy.policy import Policy
from spanjudge.storage.folder import Folder
from spanjudge.storage.parquet import read_file
from spanjudge.storage.tables import DataFile, Table

# A file that has both old and young rows is rewritten only when its oldest is overdue by this share of the age.
OVERDUE_SHARE, MAX_OVERDUE_S = 0.1, 3_600


class Retention:
    """For the holder of the writer's lock, while it is not compacting."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._arrivals: dict[Path, dict[Path, tuple[int, int]]] = {}  # first and last, by table and file
        self._forgotten_before = 0

    def apply(self, policy: Policy) -> None:
        folder = self._folder
        if policy.spans_s:
            self._expire(folder.tables["logs"], policy.spans_s)
            self._expire(folder.tables["spans"], policy.spans_s)
            next_seq = folder.inbox.progress().written_seq + 1  # read first, as spans are being written meanwhile
            oldest = min([next_seq, *(file.bounds["seq"][0] for file in folder.tables["spans"].files())])
            if oldest > self._forgotten_before:
                derived.forget_spans_before(folder, oldest)
                self._forgotten_before = oldest
        if policy.annotations_s and self._expire(folder.tables["annotations"], policy.annotations_s):
            derived.uncover_spans_before(folder, self._ago_us(policy.annotations_s))

    def _expire(self, table: Table, age_s: float) -> bool:
        """Returns whether any row went."""
        cutoff_us, overdue_us = self._ago_us(age_s), self._ago_us(age_s + min(age_s * OVERDUE_SHARE, MAX_OVERDUE_S))
        files, known = table.files(), self._arrivals.get(table.path, {})
        arrivals = {file.path: known.get(file.path) or _arrivals_us(file) for file in files}
        self._arrivals[table.path] = arrivals
        whole = [file for file in files if arrivals[file.path][1] < cutoff_us]
        mixed = [file for file in files if arrivals[file.path][0] < overdue_us and arrivals[file.path][1] >= cutoff_us]
        if whole:
            table.replace(whole, [], data_change=True)
        young = pc.field("received_at").cast(pa.int64()) >= cutoff_us
        for file in mixed:
            table.replace([file], (rows.filter(young) for rows in read_file(file.path)), data_change=True)
        return bool(whole or mixed)

    def _ago_us(self, age_s: float) -> int:
        return int((self._folder.inbox.clock() - age_s) * 1e6)


def _arrivals_us(file: DataFile) -> tuple[int, int]:
    """`seq` is never behind the time of arrival, but it stays ahead once the clock has been set back."""
    try:
        with pq.ParquetFile(file.path) as parquet:
            times = parquet.read(["received_at"], use_threads=False)["received_at"].cast(pa.int64())
    except (pa.ArrowException, OSError):  # a damaged file cannot be rewritten, but it can go whole
        return file.bounds["seq"][1], file.bounds["seq"][1]
    return pc.min(times).as_py(), pc.max(times).as_py()
