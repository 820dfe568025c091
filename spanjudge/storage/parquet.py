"""The layout of a data file: the same for a fresh write, a compaction and an erasure."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from spanjudge.storage import compute as pc
from spanjudge.storage import damage
from spanjudge.storage.attribute_index import LeftOut
from spanjudge.storage.durable import sync
from spanjudge.storage.schema import SPAN_INDEX
from spanjudge.storage.trace_hashes import TRACE_HASH, with_trace_hashes

# A row group is what a reader skips or decodes, and what a rewrite holds in memory.
ROW_GROUP_ROWS = 100_000
BATCH_ROWS = 128  # a page ends only between batches, and prompts are large
# A reader holds several copies of a page. So large rows get small groups.
LARGE_ROW_BYTES = 1 << 20
LARGE_GROUP_BYTES = 8 << 20
READ_BYTES = 64 << 20


class Compression(NamedTuple):
    """Prompts and documents recur, which zstd sees only within a page. But reading one row decodes its whole page."""

    level: int
    page_bytes: int
    page_rows: int
    group_bytes: int


QUICK = Compression(level=2, page_bytes=2 << 20, page_rows=2_048, group_bytes=48 << 20)
# Three times as slow, and a third to a half smaller.
TIGHT = Compression(level=10, page_bytes=16 << 20, page_rows=20_000, group_bytes=256 << 20)
LISTED_PAGE_BYTES = 10 << 20  # of the two columns together

_LISTED = ("input", "output")
# Text with few distinct values: a dictionary pays, and a row group's bounds can rule it out.
_REPETITIVE = {
    *("project", "name", "kind", "status", "model", "provider", "tool_name", "convention", "event_name"),
    *("version", "scope", "label", "annotator", "monitor"),
}
# Text that several rows share. A search for an id then looks at each once.
_SHARED = ("trace_id", "session_id", "resource", "otel", "long_keys", TRACE_HASH.name)
_RANDOM = ("trace_id", "span_id", "parent_id")  # looking harder for repeats in hex digits only finds false ones
_RISING = ("seq", "received_at", "start_time", "end_time", "start_ns", "end_ns", "time_ns", "target_seq", "as_of")


def tight_for(footers: Sequence[pq.FileMetaData]) -> Compression:
    """For the rows of these files. A sorted list shows texts from 50 pages, so pages of long texts get fewer rows."""
    groups = [file.row_group(group) for file in footers for group in range(file.num_row_groups)]
    chunks = (group.column(column) for group in groups for column in range(group.num_columns))
    listed = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in _LISTED)
    rows, size = sum(group.num_rows for group in groups), sum(group.total_byte_size for group in groups)
    page_rows = min(max(LISTED_PAGE_BYTES * rows // max(listed, 1), QUICK.page_rows), TIGHT.page_rows)
    overruns_pages = size * BATCH_ROWS > TIGHT.page_bytes * rows  # then only the group bounds a page
    return TIGHT._replace(page_rows=page_rows, group_bytes=(QUICK if overruns_pages else TIGHT).group_bytes)


def write_file(path: Path, schema: pa.Schema, parts: Iterable[pa.Table], compression: Compression = QUICK) -> None:
    """Write the rows and make them safe from a power cut, or leave no file."""
    left_out = LeftOut()
    small = [field.name for field in schema if field.type != pa.string() or field.name in _REPETITIVE]
    # Annotations are narrow. In small pages they would take half as much time and room again.
    page_rows = compression.page_rows if set(_LISTED) <= set(schema.names) else TIGHT.page_rows
    try:
        with pq.ParquetWriter(
            path,
            schema,
            compression="zstd",
            compression_level={name: 1 if name in _RANDOM else compression.level for name in schema.names},
            use_dictionary=[*_REPETITIVE, *_SHARED],
            column_encoding={name: "DELTA_BINARY_PACKED" for name in _RISING if name in schema.names},
            write_statistics=small,
            write_batch_size=BATCH_ROWS,
            data_page_size=compression.page_bytes,
            max_rows_per_page=page_rows,
            write_page_index=True,  # so that reading a few rows decodes only their pages
            write_page_checksum=True,
            store_schema=False,
        ) as writer:
            for group in _row_groups((_in_schema(part, schema) for part in parts), compression.group_bytes):
                left_out.add(group)
                for rows in _large_rows_apart(group):
                    writer.write_table(rows)
                del group, rows  # before the next one is gathered
            writer.add_key_value_metadata(left_out.as_metadata())
        sync(path)
        sync(path.parent)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def read_file(path: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """A file's rows, in parts. Raises `DamagedFile`, having marked it, if they cannot be decoded."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            read = columns or [name for name in file.schema.names if name != TRACE_HASH.name]  # a write adds that
            for group in range(file.num_row_groups):
                sizes = file.metadata.row_group(group)
                rows = -(-sizes.num_rows // (1 if columns else sizes.total_byte_size // READ_BYTES + 1))
                yield from map(pa.table, file.iter_batches(rows, [group], read, use_threads=False))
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


def _in_schema(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Rows of format 1 have no index."""
    for field in schema:
        if field.name in SPAN_INDEX.names and field.name not in rows.column_names:
            rows = rows.append_column(field, pa.nulls(rows.num_rows, field.type))
    return with_trace_hashes(rows) if TRACE_HASH.name in schema.names else rows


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


def _row_groups(parts: Iterable[pa.Table], group_bytes: int) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = size = 0
    for part in parts:
        if held and part.nbytes >= group_bytes:  # else each merge would add to a group that is full already
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
        if part.num_rows:
            held.append(part)
            rows, size = rows + part.num_rows, size + part.nbytes
        if rows >= ROW_GROUP_ROWS or size >= group_bytes:
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held)
