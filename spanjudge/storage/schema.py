"""The columns of the three Delta tables. A change here is a change of the data format (see `folder.py`).

Free-form values are JSON text, so that no type is ever inferred from data. An absent value is null, never empty.
"""

from typing import Literal

import pyarrow as pa

TableName = Literal["spans", "logs", "annotations"]

# Projects that start with this hold our own traces, such as those of experiments. Monitors pass over them.
OWN_PROJECTS = "spanjudge-"
PROJECT_KEY = "openinference.project.name"  # the attribute that names a span's project

_TEXT, _JSON, _INT, _FLOAT, _BOOL = pa.string(), pa.string(), pa.int64(), pa.float64(), pa.bool_()
_TIME = pa.timestamp("us", tz="UTC")  # Delta has no nanosecond type

# Every table starts with these. They come from the inbox, never from a sender's clock.
ARRIVAL = pa.schema(
    [
        ("seq", _INT),  # unique across tables, and rising in order of arrival
        ("received_at", _TIME),
        ("imported", _BOOL),  # came from a file, so live monitors leave it alone
    ]
)

SPANS = pa.schema(
    [
        ("project", _TEXT),
        ("trace_id", _TEXT),
        ("span_id", _TEXT),
        ("parent_id", _TEXT),
        ("name", _TEXT),
        ("kind", _TEXT),
        ("status", _TEXT),
        ("status_message", _TEXT),
        ("start_time", _TIME),  # null where the sender gave 0 or more than int64 holds
        ("end_time", _TIME),
        ("start_ns", _INT),  # as sent, clamped to int64; never null
        ("end_ns", _INT),
        ("duration_ms", _FLOAT),  # null where the clock is absurd
        ("model", _TEXT),
        ("provider", _TEXT),
        ("input", _TEXT),
        ("output", _TEXT),
        ("input_messages", _JSON),
        ("output_messages", _JSON),
        ("tool_calls", _JSON),
        ("tool_name", _TEXT),
        ("available_tools", _JSON),
        ("documents", _JSON),
        ("prompt_tokens", _INT),
        ("completion_tokens", _INT),
        ("cost_usd", _FLOAT),
        ("session_id", _TEXT),
        ("user_id", _TEXT),
        ("attributes", _JSON),  # never null
        ("resource", _JSON),  # never null
        ("events", _JSON),
        ("links", _JSON),
        ("otel", _JSON),  # the rest of what was sent: instrumentation scope, span kind, trace state, dropped counts
        ("convention", _TEXT),
        ("dropped_attributes", _INT),  # attributes that the sender's SDK cut; 0 if none
        ("warning", _TEXT),  # what is wrong with the span: an absurd clock, or why it could not be normalised
        ("awaits_logs", _BOOL),  # a model call whose messages may come as log records
    ]
)

# The spans' files have these too. The Delta table does not list them, and `attribute_index.py` says what they are for.
SPAN_INDEX = pa.schema(
    [
        ("short_attributes", _JSON),  # `attributes` without content and long values; null in rows of format 1
        ("long_keys", _JSON),  # the keys that it leaves out, each as far as its first index
    ]
)

# One row per log record that names a span. The `spans` view joins their messages onto it.
LOGS = pa.schema(
    [
        ("trace_id", _TEXT),
        ("span_id", _TEXT),
        ("record_id", _TEXT),  # a hash of the record, the same when it is sent again
        ("time_ns", _INT),  # its time, else its observed time; never null
        ("event_name", _TEXT),
        ("body", _JSON),
        ("attributes", _JSON),
        ("input", _TEXT),  # the text of this record's last user message
        ("output", _TEXT),
        ("input_messages", _JSON),  # this record's share of each list
        ("output_messages", _JSON),
        ("tool_calls", _JSON),
        ("available_tools", _JSON),
    ]
)

# Every outcome ever written. The `annotations` view picks the current ones.
ANNOTATIONS = pa.schema(
    [
        ("name", _TEXT),
        ("version", _TEXT),  # null for results made outside a monitor
        ("scope", _TEXT),
        ("trace_id", _TEXT),
        ("span_id", _TEXT),
        ("position", _INT),
        ("session_id", _TEXT),
        ("status", _TEXT),
        ("score", _FLOAT),
        ("label", _TEXT),
        ("explanation", _TEXT),  # for skipped and error rows, the reason
        ("annotator", _TEXT),
        ("identifier", _TEXT),  # tells apart several annotators of one kind, such as reviewers
        ("monitor", _TEXT),
        ("metadata", _JSON),
        ("digest", _INT),  # a hash of the bound inputs
        ("target_seq", _INT),  # the `seq` of the target's first span, which finds its rows without a scan
        ("as_of", _INT),  # the inputs held every row up to this `seq`
    ]
)

# What makes a row that was sent twice the same row.
KEYS: dict[TableName, list[str]] = {"spans": ["span_id", "trace_id"], "logs": ["record_id", "span_id", "trace_id"]}

CONTENT: dict[TableName, pa.Schema] = {"spans": SPANS, "logs": LOGS, "annotations": ANNOTATIONS}


def with_column(rows: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """The rows with other values in one of their columns."""
    return rows.set_column(rows.schema.get_field_index(name), name, values)
