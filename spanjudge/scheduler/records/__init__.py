"""Records: the plain data that evaluators read, made from the spans of a target. Pure functions, with no I/O.

`fields` names the fields and the columns behind them, and `scopes` makes the record of each scope. `tool_calls` and
`trajectory` tell what an agent did, and `former` gives a record as results of data format 1 were made from it.
"""

from spanjudge.scheduler.records.fields import (
    ALL_FIELDS,
    INSTANT,
    OF_LAST_CALL,
    TOTALS,
    Record,
    Traces,
    columns_for,
    in_order,
    trace_columns_for,
)
from spanjudge.scheduler.records.former import former_record
from spanjudge.scheduler.records.scopes import (
    MAX_SPAN_SOURCES,
    document_records,
    gap,
    session_record,
    span_records,
    trace_record,
)

__all__ = [
    "ALL_FIELDS",
    "INSTANT",
    "MAX_SPAN_SOURCES",
    "OF_LAST_CALL",
    "TOTALS",
    "Record",
    "Traces",
    "columns_for",
    "document_records",
    "former_record",
    "gap",
    "in_order",
    "session_record",
    "span_records",
    "trace_columns_for",
    "trace_record",
]
