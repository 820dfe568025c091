"""Writes query results as Parquet, JSON Lines or CSV."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from spanjudge.errors import UsageError
from spanjudge.storage.durable import replacing
from spanjudge.storage.plain_values import plain_rows

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")

Write = Callable[[Iterator[pa.Table], BinaryIO], None]


def export(parts: Iterable[pa.Table], path: Path, file_format: str | None = None) -> int:
    """Write the parts, of which there is at least one, and return their rows. A failure leaves `path` as it was."""
    write = writer_for(file_format or path.suffix.removeprefix("."))
    rows = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal rows
        for part in parts:
            rows += part.num_rows
            yield part

    with replacing(path) as draft, draft.open("wb") as file:
        write(counted(), file)
    return rows


def writer_for(file_format: str) -> Write:
    writers = {"parquet": _parquet, "jsonl": _json_lines, "ndjson": _json_lines, "csv": _csv}
    if file_format.lower() not in writers:
        raise UsageError(f"cannot export as {file_format!r}: use .parquet, .jsonl or .csv")
    return writers[file_format.lower()]


def _parquet(parts: Iterator[pa.Table], file: BinaryIO) -> None:
    first = next(parts)
    with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(part)


def _json_lines(parts: Iterator[pa.Table], file: BinaryIO) -> None:
    for part in parts:
        file.write(msgspec.json.Encoder().encode_lines(plain_rows(part)))


def _csv(parts: Iterator[pa.Table], file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="", write_through=True)
    writer = csv.writer(text)
    for number, part in enumerate(parts):
        if number == 0:
            writer.writerow(part.column_names)
        writer.writerows(zip(*(map(_as_text, column.to_pylist()) for column in part.columns), strict=True))
    text.detach()


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _needs_escape(value) else value


def unescaped(cell: str) -> str:
    """The text that was written to this cell of a CSV file."""
    return cell[1:] if cell.startswith("'") and _needs_escape(cell) else cell


def _needs_escape(text: str) -> bool:
    """So does text that only looks escaped, or it could not be read back."""
    return text.lstrip("' ").startswith(_FORMULA_STARTS)
