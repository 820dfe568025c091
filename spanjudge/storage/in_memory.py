"""The views of spans and traces, over rows that are in no folder."""

import duckdb
import pyarrow as pa

from spanjudge.storage.plain_values import plain_rows, with_json_marked
from spanjudge.storage.reader import Row
from spanjudge.storage.views.spans import definitions


def query_spans(span_rows: pa.Table, *queries: str) -> list[list[Row]]:
    """The rows of each query. `span_rows` are as the writer makes them, or as the `spans` view gives them."""
    defined = definitions(with_logs=False)
    views = ", ".join(f"{name} AS ({defined[name]})" for name in ("spans", "usage_repeats", "traces"))
    with duckdb.connect() as database:
        database.register("span_rows", span_rows)
        results = (database.sql(f"WITH {views} FROM ({query})") for query in queries)
        return [plain_rows(with_json_marked(result.to_arrow_table(), result.types)) for result in results]


def with_logged_content(span_rows: pa.Table, log_rows: pa.Table) -> pa.Table:
    """The rows of the `spans` view."""
    defined = definitions(with_logs=True)
    with duckdb.connect() as database:
        database.register("span_rows", span_rows)
        database.register("log_rows", log_rows)
        return database.sql(f"WITH log_content AS ({defined['log_content']}) {defined['spans']}").to_arrow_table()
