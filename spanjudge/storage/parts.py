"""Splits a read so that spans with large content, such as inline images, are in memory only a few at a time."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from spanjudge.storage.parquet import LARGE_ROW_BYTES
from spanjudge.storage.reader import Reader
from spanjudge.storage.schema import TableName
from spanjudge.storage.tables import DataFile
from spanjudge.storage.within import Among

USUAL_ROW_BYTES = 16 << 10  # callers bound the number of rows, so only what lies beyond this counts
PART_BYTES = 16 << 20

RowGroup = tuple[int, int, int]  # its first and last `seq`, and the excess bytes of its mean row


def excess_bytes(reader: Reader, seqs: Sequence[int]) -> np.ndarray:
    """About how much more than usual each span holds, with its log records. No content is read."""
    excess = _excess(_wide_groups(reader, "spans", Among(seqs)), seqs)
    if logs := _wide_groups(reader, "logs", None):
        sql = "SELECT s.seq AS span, l.seq AS log FROM span_rows s JOIN log_rows l USING (trace_id, span_id)"
        pairs = reader.table(sql, within={"spans": Among(seqs)})
        places = {seq: place for place, seq in enumerate(seqs)}
        for span, size in zip(pairs["span"].to_pylist(), _excess(logs, pairs["log"].to_pylist()), strict=True):
            excess[places[span]] += size
    return excess


def large_bytes(reader: Reader, seqs: Sequence[int] | None) -> int:
    """About how much the large ones among these spans hold. With None, a lower bound for the whole store."""
    if seqs is None:
        groups = _wide_groups(reader, "spans", None) + _wide_groups(reader, "logs", None)
        sizes = np.array([size for _, _, size in groups])
    else:
        sizes = excess_bytes(reader, seqs)
    return int(sizes[sizes > LARGE_ROW_BYTES // 2].sum())


def in_parts(reader: Reader, seqs: Sequence[int]) -> Iterator[slice]:
    """Slices of `seqs`, in order. Spans of the usual size make one."""
    totals, start = np.concatenate([[0], np.cumsum(excess_bytes(reader, seqs))]), 0
    while start < len(seqs):
        end = max(int(np.searchsorted(totals, totals[start] + PART_BYTES, "right")) - 1, start + 1)
        yield slice(start, end)
        start = end


def _excess(groups: Sequence[RowGroup], seqs: Sequence[int]) -> np.ndarray:
    wanted, excess = np.array(seqs, np.int64), np.zeros(len(seqs), np.int64)
    order = np.argsort(wanted)
    ordered = wanted[order]
    for first, last, size in sorted(groups, key=lambda group: group[2]):  # where ranges overlap, the widest counts
        excess[order[np.searchsorted(ordered, first) : np.searchsorted(ordered, last, "right")]] = size
    return excess


def _wide_groups(reader: Reader, table: TableName, among: Among | None) -> list[RowGroup]:
    files = (file for folder in reader.folders for file in folder.tables[table].files())
    return [group for file in files if among is None or among.touches(file) for group in _wide_groups_of(file)]


@lru_cache(maxsize=4_096)
def _wide_groups_of(data_file: DataFile) -> list[RowGroup]:
    """Large rows have row groups of their own, so a group's mean is a fair guess at each of its rows."""
    if (file := data_file.footer()) is None:
        return []
    column, wide = file.schema.names.index("seq"), []
    for group in map(file.row_group, range(file.num_row_groups)):
        if (excess := group.total_byte_size // max(group.num_rows, 1) - USUAL_ROW_BYTES) > 0:
            seqs = group.column(column).statistics
            wide.append((seqs.min, seqs.max, excess))
    return wide
