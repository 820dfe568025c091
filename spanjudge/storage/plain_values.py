"""Query results as plain Python values, with JSON decoded."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import msgspec
import pyarrow as pa

from spanjudge.errors import QueryError

_JSON_FIELD = {b"spanjudge": b"json"}


def plain_rows(table: pa.Table) -> list[dict[str, Any]]:
    """Rows as dicts, with JSON columns decoded."""
    columns = [plain_values(field, column) for field, column in zip(table.schema, table.columns, strict=True)]
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def plain_values(field: pa.Field, column: pa.ChunkedArray) -> list[Any]:
    try:
        return _plain_values(field, column)
    except (OverflowError, ValueError, msgspec.DecodeError) as error:  # infinity, the year 12000, NaN within JSON
        raise QueryError(f"cannot read a value of the column {field.name!r} ({error}); cast it to TEXT") from None


def _plain_values(field: pa.Field, column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_timestamp(field.type) and field.type.unit == "ns":  # finer than a datetime
        column = column.cast(pa.timestamp("us", field.type.tz), safe=False)
    values: list[Any] = column.to_pylist()
    if is_json(field):
        decode = msgspec.json.Decoder().decode
        return [None if text is None else decode(text) for text in values]
    if pa.types.is_decimal(field.type):  # a sum of integers, or a number with a point
        number = float if field.type.scale else int
        return [None if value is None else number(value) for value in values]
    return list(map(_with_timedeltas, values)) if "month_day_nano_interval" in str(field.type) else values


def _with_timedeltas(value: Any) -> Any:
    if isinstance(value, pa.MonthDayNano):  # DuckDB too takes a month for 30 days
        return timedelta(days=30 * value.months + value.days, microseconds=value.nanoseconds // 1_000)
    if isinstance(value, dict):
        return {key: _with_timedeltas(each) for key, each in value.items()}
    return list(map(_with_timedeltas, value)) if isinstance(value, list | tuple) else value


def is_json(field: pa.Field) -> bool:
    return bool(field.metadata == _JSON_FIELD)


def with_json_marked(table: pa.Table, types: Sequence[object]) -> pa.Table:
    """With what Arrow would lose: which text is JSON."""
    fields = [
        field.with_metadata(_JSON_FIELD) if str(kind) == "JSON" else field
        for field, kind in zip(table.schema, types, strict=True)
    ]
    return pa.Table.from_arrays(table.columns, schema=pa.schema(fields))
