"""The fields of a record, and the columns that each is made from."""

from collections.abc import Collection, Sequence
from typing import Any

from spanjudge.storage.annotations import Scope
from spanjudge.storage.views import SPAN_COLUMNS

Record = dict[str, Any]
Spans = Sequence[Record]  # of one trace, in order of start
Traces = Sequence[tuple[Record, Spans]]  # each row of the `traces` view with its spans, in order of start

INSTANT = "%Y-%m-%dT%H:%M:%S.%fZ"  # how a record spells a time

SPAN_FIELDS = tuple(name for name in SPAN_COLUMNS if name not in ("seq", "received_at", "imported", "awaits_logs"))
TOTALS = ("span_count", "duration_ms", "prompt_tokens", "completion_tokens", "cost_usd")
OF_LAST_CALL = ("model", "provider", "input_messages", "output_messages")
TRACE_FIELDS = (
    *("project", "trace_id", "name", "start_time", "status", "input", "output", "session_id", "user_id"),
    *TOTALS,
)

# Parts of a span's columns that are cheaper to load than the whole. `targets` has their SQL.
_EXCERPTS = (
    "tool_result",  # the output of a TOOL span
    "latest_messages",  # a model call's input from the last assistant message on, if that has a tool's result
    "agent_messages",  # what an agent or a chain put out, or Pipecat sent to a model, if that has a tool call
)
_OF_TOOL_CALLS = ("tool_calls", "tool_name", "name", "input", "status", "status_message", *_EXCERPTS)

# The columns that a field is made from, where those are not just its own.
_MADE_FROM = {
    "reference": ("documents", "input_messages", "tool_result"),
    "query": ("input",),
    "document": ("documents",),
    "conversation": ("input_messages", "output_messages", "input", "output"),
    "system_prompt": ("input_messages",),
    "trajectory": (*_OF_TOOL_CALLS, "output", "documents"),
    "slowest_step": ("name", "duration_ms"),
    "costliest_step": ("name", "cost_usd"),
    "spans": SPAN_FIELDS,
    "traces": (*SPAN_FIELDS, *_EXCERPTS),
}
ALL_FIELDS = frozenset({*SPAN_FIELDS, *TRACE_FIELDS, *_MADE_FROM})


def in_order(fields: Collection[str]) -> Collection[str]:
    """A set's order differs between processes. A record's must not, or its digest would, and it would be redone."""
    return dict.fromkeys(sorted(fields))


def columns_for(fields: Collection[str], scope: Scope) -> set[str]:
    """The span columns that these fields are made from."""
    columns = {column for field in fields for column in _MADE_FROM.get(field, (field,))}
    if scope == "document":
        columns.add("documents")
    if scope == "span" and "output" in columns:
        columns.add("status")  # which says why there is none
    if scope in ("span", "document"):
        return columns & {*SPAN_FIELDS, "tool_result"}
    return columns.union(_OF_TOOL_CALLS if "tool_calls" in fields else ()) & {*SPAN_FIELDS, *_EXCERPTS}


def trace_columns_for(fields: Collection[str]) -> set[str]:
    """The columns of the `traces` view that these fields are made from."""
    columns = {name for name in TRACE_FIELDS if name in fields or "traces" in fields}
    if any(name in fields for name in ("query", "conversation", "trajectory")):
        columns |= {"input", "output"}
    return columns | {"failed"} if "output" in columns else columns
