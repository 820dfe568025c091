"""The rows of Parquet and CSV files, a few at a time, each with its place in the file."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from spanjudge.collector import formats
from spanjudge.collector.formats import lookalikes
from spanjudge.collector.formats.cells import CsvRow, Record
from spanjudge.collector.limits import BadRequest

ROWS_AT_ONCE = 128
BYTES_AT_ONCE = 16 << 20
MAX_LINES_ABOVE_HEADER = 50
MAX_HEADER_CHARS = 1 << 20
SEPARATORS = ",;\t|"


def parquet_rows(file: io.BufferedIOBase) -> Iterator[tuple[str, Record]]:
    try:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if not formats.reader_for(names := _usual(parquet.schema_arrow.names)):
            raise BadRequest(lookalikes.refusal(names))
        parts = _parts(parquet)
        rows = (row for part in parts for row in part.rename_columns(names).to_pylist(maps_as_pydicts="lossy"))
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except pa.ArrowException as error:
        raise BadRequest(f"the Parquet file is damaged or cut short ({error})") from error


def _parts(parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    for group in range(parquet.num_row_groups):
        sizes = parquet.metadata.row_group(group)
        fitting = BYTES_AT_ONCE * sizes.num_rows // max(sizes.total_byte_size, 1)
        yield from parquet.iter_batches(min(max(fitting, 1), ROWS_AT_ONCE), [group], use_threads=False)


def csv_rows(file: IO[str], max_row_chars: int) -> Iterator[tuple[str, Record]]:
    lines = iter(lambda: file.readline(max_row_chars), "")
    above, separator, is_spaced, written = _header(lines)
    names = _usual(written)
    csv.field_size_limit(max(csv.field_size_limit(), max_row_chars))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    while True:
        place = f"line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise BadRequest(f"{place}: a quote is out of place, or the file is cut short ({error})") from error
        if cells is None:
            return
        if not any(map(str.strip, cells)) or _names(cells) == written:  # files joined end to end repeat the header
            continue
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise BadRequest(f"{place} has {len(cells)} cells, and the header {len(names)}")
        yield place, CsvRow((name, cell or None) for name, cell in zip(names, cells, strict=False))


def _header(lines: Iterator[str]) -> tuple[int, str, bool, tuple[str, ...]]:
    """The header's line, its separator, whether a space follows that, and the columns' names."""
    first: tuple[str, ...] = ()
    for number, line in enumerate(itertools.islice(lines, MAX_LINES_ABOVE_HEADER), 1):
        start = line[: min(MAX_HEADER_CHARS, csv.field_size_limit())]
        splits = {
            each: _names(next(csv.reader([start], delimiter=each, skipinitialspace=True), [])) for each in SEPARATORS
        }
        separator, names = max(splits.items(), key=lambda split: len(split[1]))
        if formats.reader_for(_usual(names)):
            return number, separator, start.count(f"{separator} ") >= len(names) - 1, names
        first = first if any(first) else names
    raise BadRequest(lookalikes.refusal(first if len(first) > 1 else None))


def _names(cells: list[str]) -> tuple[str, ...]:
    names = [cell.strip("\ufeff \t") for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _usual(names: Sequence[str]) -> tuple[str, ...]:
    """No export capitalises its own columns. A user's key after a dot keeps its case, unless that was changed too."""

    def lowered(name: str) -> str:
        start, dot, key = name.partition(".")
        is_changed = start.isupper() or start == "Context" or (start.istitle() and name.istitle())
        return name.lower() if is_changed else start.lower() + dot + key if start[:1].isupper() else name

    taken = set(names)
    return tuple(name if lowered(name) in taken else lowered(name) for name in names)
