"""The layout of a data file: the same for a fresh write, a compaction and an erasure."""

import errno
from collections.abc import Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanjudge.storage import damage
from spanjudge.storage.durable import sync

# A row group is what a reader skips or decodes, and what a rewrite holds in memory.
ROW_GROUP_ROWS = 100_000
ROW_GROUP_BYTES = 48 << 20
# A reader holds several copies of a page, and a page ends only every 128 rows. So large rows get small groups.
LARGE_ROW_BYTES = 1 << 20
LARGE_GROUP_BYTES = 8 << 20


class Compression(NamedTuple):
    """Prompts and documents recur, which zstd sees only within a page. But reading one row decodes its whole page."""

    level: int
    page_bytes: int
    page_rows: int


QUICK = Compression(level=2, page_bytes=2 << 20, page_rows=2_048)
TIGHT = Compression(level=9, page_bytes=8 << 20, page_rows=20_000)  # four times as slow, and nearly a third smaller

# Text with few distinct values: a dictionary pays, and a row group's bounds can rule it out.
_REPETITIVE = {
    *("project", "name", "kind", "status", "model", "provider", "tool_name", "convention", "event_name"),
    *("version", "scope", "label", "annotator", "monitor"),
}
# Text that several rows share. A search for an id then looks at each once.
_SHARED = ("trace_id", "session_id", "resource", "otel")


def write_file(
    path: Path, schema: pa.Schema, parts: Iterable[pa.Table], compression: Compression = QUICK
) -> pq.FileMetaData:
    """Write the rows and make them safe from a power cut, or leave no file."""
    small = [field.name for field in schema if field.type != pa.string() or field.name in _REPETITIVE]
    try:
        with pq.ParquetWriter(
            path,
            schema,
            compression="zstd",
            compression_level=compression.level,
            use_dictionary=[*_REPETITIVE, *_SHARED],
            write_statistics=small,
            write_batch_size=128,  # a page ends only between batches, and prompts are large
            data_page_size=compression.page_bytes,
            max_rows_per_page=compression.page_rows,
            write_page_index=True,  # so that reading a few rows decodes only their pages
            write_page_checksum=True,
            store_schema=False,
        ) as writer:
            for group in _row_groups(parts):
                for rows in _large_rows_apart(group):
                    writer.write_table(rows)
        sync(path)
        sync(path.parent)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return pq.read_metadata(path)


def read_file(path: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """A file's rows, a row group at a time. Raises `DamagedFile`, having marked it, if they cannot be decoded."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for group in range(file.num_row_groups):
                yield file.read_row_group(group, columns, use_threads=False)
    except (OSError, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None) not in (None, errno.ENOENT):  # such as too many open files, which passes
            raise
        raise damage.mark(path) from error


def is_damaged(path: Path) -> bool:
    try:
        for _ in read_file(path):
            pass
    except damage.DamagedFile:
        return True
    return False


def column_bounds(file: pq.FileMetaData, column: str) -> tuple[int, int] | None:
    index = file.schema.names.index(column)
    groups = [file.row_group(group).column(index).statistics for group in range(file.num_row_groups)]
    known = [stats for stats in groups if stats is not None and stats.has_min_max]
    return (min(stats.min for stats in known), max(stats.max for stats in known)) if known else None


def null_count(file: pq.FileMetaData, column: str) -> int:
    index = file.schema.names.index(column)
    return sum(file.row_group(group).column(index).statistics.null_count for group in range(file.num_row_groups))


def _large_rows_apart(group: pa.Table) -> Iterator[pa.Table]:
    if group.nbytes < LARGE_ROW_BYTES:
        yield group
        return
    lengths = [pc.binary_length(column).fill_null(0) for column in group.columns if column.type == pa.string()]
    sizes = reduce(pc.add, lengths, pa.repeat(pa.scalar(0, pa.int64()), group.num_rows))
    start = end = held = 0  # the run of large rows so far
    for row in pc.indices_nonzero(pc.greater_equal(sizes, LARGE_ROW_BYTES)).to_pylist():
        size = sizes[row].as_py()
        if row > end or held + size > LARGE_GROUP_BYTES:
            yield from filter(len, (group[start:end], group[end:row]))
            start, held = row, 0
        end, held = row + 1, held + size
    yield from filter(len, (group[start:end], group[end:]))


def _row_groups(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = size = 0
    for part in parts:
        if held and part.nbytes >= ROW_GROUP_BYTES:  # else each merge would add to a group that is full already
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
        if part.num_rows:
            held.append(part)
            rows, size = rows + part.num_rows, size + part.nbytes
        if rows >= ROW_GROUP_ROWS or size >= ROW_GROUP_BYTES:
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held)
