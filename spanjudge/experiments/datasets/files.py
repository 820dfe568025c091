"""Rows from the files that people keep examples in: CSV, JSON Lines, JSON and Parquet.

A CSV cell is always text. Nothing is guessed to be a number or a date, so `007` and `1,234` arrive as they were typed.
"""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from spanjudge.errors import UsageError

MAX_FILE_BYTES = 1 << 30
MAX_LINES_ABOVE_HEADER = 50
SEPARATORS = ",;\t|"

_TABLE_KEYS = ("data", "examples", "cases", "rows", "records")
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計|합계)\W*", re.IGNORECASE)
_FIGURE = re.compile(r"\W*\d[\d\W]*")

Row = tuple[str, Any]  # where it stands, for messages, and what it holds


class NoHeader(UsageError):
    """No line of a CSV file names a column that is looked for. `remedy` is the caller's way to name others."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(f"{cause}, or {remedy}" if remedy else cause)
        self.cause = cause


def column_key(name: object) -> str:
    """One spelling for `Expected Output`, `expected-output` and `expected_output`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_rows(path: Path, header_names: Collection[str]) -> list[Row]:
    """Every row of the file. A CSV file's header is its first line that holds one of `header_names`."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB; split it")
    names = {column_key(name) for name in header_names}
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return _without_totals(list(_csv_rows(path, names)))
        case ".jsonl" | ".ndjson" | ".json":
            return _json_rows(path, names)
        case ".parquet":
            return _parquet_rows(path)
    raise UsageError(f"{path}: save examples as .csv, .tsv, .jsonl, .json or .parquet")


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 (see byte {error.start}); save it as UTF-8") from None


def _json_rows(path: Path, header_names: set[str]) -> list[Row]:
    """The file's values, or the rows inside them where they are a table's wrapping, such as the API's reply."""
    values = list(_json_values(path))
    are_pages = all(isinstance(value, dict) and "next_offset" in value for _, value in values)
    tables = [_table(value, header_names) for _, value in values] if are_pages or len(values) == 1 else []
    if not tables or None in tables:
        return values
    if are_pages and (offset := values[-1][1]["next_offset"]) is not None:
        raise UsageError(
            f"{path} holds only some of a dataset's examples: add the API's pages from offset={offset} on, "
            "or save them all with `spanjudge dataset show NAME --json`"
        )
    return [(f"{path}, item {number}", row) for number, row in enumerate(chain(*filter(None, tables)), 1)]


def _table(value: Any, header_names: set[str]) -> list[Any] | None:
    """The rows that an object holds, unless it is a row itself."""
    if not isinstance(value, dict) or not value:
        return None
    columns = list(value.values())
    if all(isinstance(each, dict) and each and all(map(str.isdecimal, each)) for each in columns):  # pandas' default
        return [{name: column.get(number) for name, column in value.items()} for number in columns[0]]
    if header_names.intersection(map(column_key, value)):
        return None
    if isinstance(value.get("columns"), list) and isinstance(data := value.get("data"), list):  # and its `split`
        return [dict(zip(value["columns"], row, strict=False)) if isinstance(row, list) else row for row in data]
    for key, inner in value.items():
        if isinstance(inner, list) and all(isinstance(row, dict) for row in inner):
            if column_key(key) in _TABLE_KEYS or (inner and header_names.intersection(map(column_key, inner[0]))):
                return inner
        elif key == "data" and (rows := _table(inner, header_names)) is not None:
            return rows
    return None


def _json_values(path: Path) -> Iterator[Row]:
    """Values one after another, on a line each or spread over several. An array stands for its items."""
    text, decoder, blank = _text(path), json.JSONDecoder(), re.compile(r"(?:\s|```\w*)*+")  # a chat adds fences
    line, previous, end = 1, 0, 0
    while (start := blank.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, previous = line + text.count("\n", previous, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise UsageError(f"{path}, line {line}: a value is nested too deeply, or a number is too long") from None
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow.parquet as pq

    try:
        table = pq.read_table(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from None
    table = table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    return [(f"{path}, row {number}", row) for number, row in enumerate(table.to_pylist(maps_as_pydicts="lossy"), 1)]


def _csv_rows(path: Path, header_names: set[str]) -> Iterator[Row]:
    lines = io.StringIO(unicodedata.normalize("NFC", _text(path))).readlines()
    csv.field_size_limit(MAX_FILE_BYTES)
    above, separator, names = _find_header(path, lines, header_names)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{path}, line {above + 1}: more than one column is named {repeated[0]!r}")
    fences = [number for number, line in enumerate(lines) if line.startswith("```")]  # as copied from a chat
    if fences and fences[0] < above < fences[-1] and len(fences) % 2 == 0:
        del lines[fences[-1] :]
    reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        place = f"{path}, line {above + 2 + reader.line_num}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(f'{place}: a quote is out of place ({error}); inside quotes, write " as ""') from None
        if not any(cells) or [column_key(cell) for cell in cells] == names:  # files joined end to end repeat it
            continue
        if any(cells[len(names) :]):
            raise UsageError(f"{place} has more cells than the header; put text that holds {separator!r} in quotes")
        cells += [""] * (len(names) - len(cells))
        # A first column without a name is the row numbers that pandas and R write.
        if stray := [cell for name, cell in zip(names[1:], cells[1:], strict=False) if cell and not name]:
            raise UsageError(f"{place}: {stray[0]!r:.60} is in a column that has no name")
        yield place, {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


def _without_totals(rows: list[Row]) -> list[Row]:
    """Less a spreadsheet's total rows: the word, and beside it only figures that are no example's own."""

    def is_labelled(label: str = "", *figures: str) -> bool:
        return bool(figures and _TOTAL.fullmatch(label) and all(map(_FIGURE.fullmatch, figures)))

    labelled = {place for place, row in rows if is_labelled(*filter(None, row.values()))}
    others = [row for place, row in rows if place not in labelled]
    return [(place, row) for place, row in rows if place not in labelled or not _sums_up(row, others)]


def _sums_up(row: dict[str, str | None], others: list[dict[str, str | None]]) -> bool:
    """Whether it has a gap in a column that is mostly filled, a figure under text, or a column's sum."""
    for name, cell in row.items():
        column = [text for other in others if (text := other[name])]
        if cell is None:
            if len(column) > len(others) / 2:
                return True
        elif _FIGURE.fullmatch(cell) and column:
            if not any(map(_FIGURE.fullmatch, column)):
                return True
            with suppress(ValueError):
                if len(column) > 1 and math.isclose(float(cell), math.fsum(map(float, column))):
                    return True
    return False


def _find_header(path: Path, lines: list[str], header_names: set[str]) -> tuple[int, str, list[str]]:
    """How many lines stand above the header, the separator, and the columns' names."""
    for above, line in enumerate(lines[:MAX_LINES_ABOVE_HEADER]):
        splits = {
            each: [column_key(cell) for cell in next(csv.reader([line], delimiter=each, skipinitialspace=True))]
            for each in SEPARATORS
        }
        if fitting := [each for each, names in splits.items() if header_names.intersection(names)]:
            separator = max(fitting, key=lambda each: len(splits[each]))
            # With one column nothing separates, so a comma in a question is part of it.
            return above, separator if len(splits[separator]) > 1 else "\x1f", splits[separator]
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        raise UsageError(f"{path} is empty")
    raise NoHeader(
        f"{path}: no header names any of the columns {', '.join(sorted(header_names))}. The first line is "
        f"{first!r:.120}. Rename a column"
    )
