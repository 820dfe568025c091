"""Runs a condition on a made-up row, which shows wrong types, dates and patterns now rather than never."""

import functools
from collections.abc import Mapping, Sequence

import duckdb
import pyarrow as pa

from spanjudge.storage import views
from spanjudge.storage.filters.filter import FilterError
from spanjudge.storage.schema import ARRIVAL, SPANS

_SPAN = pa.schema([*SPANS, *ARRIVAL])


def rehearse(sql: str, operands: Sequence[str], joined: Mapping[str, pa.DataType]) -> None:
    """`operands` must be conditions too. `joined` has the columns beyond a span's."""
    schema = pa.schema([*_SPAN, *joined.items()])
    json = ", ".join(f"{name}::JSON AS {name}" for name in schema.names if is_json_column(name))
    source = f'FROM (SELECT * REPLACE ({json}) FROM "row")'
    with _connect() as database:
        database.register("row", _made_up(schema))
        try:
            # DuckDB takes a number or a text for true, so `user_id = 1 OR 2` would match every span.
            kinds = database.sql(f"SELECT {', '.join(operands)} {source}").types if operands else []
            for operand, kind in zip(operands, kinds, strict=True):
                if str(kind) != "BOOLEAN":
                    raise FilterError(
                        f"{operand[:60]} is not a condition. Each side of AND, OR and NOT must be one; "
                        "for several values write user_id IN ('1', '2')"
                    )
            result = database.sql(f"SELECT {sql} {source}")
            result.to_arrow_table()
        except duckdb.Error as error:
            raise FilterError(f"the filter cannot run: {str(error).splitlines()[0]}") from None
        if str(result.types[0]) != "BOOLEAN":
            raise FilterError("a filter must be true or false for each span, as kind = 'LLM' is")


def is_json_column(name: str) -> bool:
    return name.removeprefix("trace_") in views.JSON_COLUMNS


@functools.cache
def trace_columns() -> dict[str, pa.DataType]:
    """As the `traces` view has them."""
    defined = ", ".join(
        f"{name} AS ({body})"
        for name, body in views.spans.definitions(with_logs=False).items()
        if name != "log_content"
    )
    with _connect() as database:
        database.register("span_rows", _SPAN.empty_table())
        return {field.name: field.type for field in database.sql(f"WITH {defined} FROM traces").to_arrow_table().schema}


def _made_up(schema: pa.Schema) -> pa.Table:
    def value(field: pa.Field) -> object:
        return "{}" if is_json_column(field.name) else {pa.string(): "text", pa.bool_(): True}.get(field.type, 1)

    return pa.table({field.name: pa.array([value(field)], field.type) for field in schema})


def _connect() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"enable_external_access": False, "autoload_known_extensions": False, "threads": 1})
