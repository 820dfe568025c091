"""Records: the plain data that evaluators read, made from the spans of a target. Pure functions, with no I/O."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from spanjudge.storage.annotations import Scope
from spanjudge.storage.views import SPAN_COLUMNS

Record = dict[str, Any]
Spans = Sequence[Record]  # of one trace or session, in order of start

# A span sees the sources that its trace had gathered by the time it ended. The cap keeps a huge trace linear.
MAX_SPAN_SOURCES = 50

INSTANT = "%Y-%m-%dT%H:%M:%S.%fZ"  # how a record spells a time

SPAN_FIELDS = tuple(name for name in SPAN_COLUMNS if name not in ("seq", "received_at", "imported", "awaits_logs"))
TOTALS = ("span_count", "duration_ms", "prompt_tokens", "completion_tokens", "cost_usd")
OF_LAST_CALL = ("model", "provider", "input_messages", "output_messages")
TRACE_FIELDS = (
    "project",
    "trace_id",
    "name",
    "start_time",
    "status",
    "input",
    "output",
    "session_id",
    "user_id",
    *TOTALS,
)

# The columns that a field is made from, where those are not just its own.
_MADE_FROM = {
    "reference": ("documents", "input_messages", "tool_result"),
    "query": ("input",),
    "document": ("documents",),
    "conversation": ("input_messages", "output_messages", "input", "output"),
    "spans": SPAN_FIELDS,
    "traces": (*SPAN_FIELDS, "tool_result"),
}
ALL_FIELDS = frozenset({*SPAN_FIELDS, *TRACE_FIELDS, *_MADE_FROM})

# If the SDK cut a model call's attributes, what is left may end at an older turn.
_UNSAFE_WHEN_CUT = ("input", "query", "input_messages", "conversation")


def in_order(fields: Collection[str]) -> Collection[str]:
    """A set's order differs between processes. A record's must not, or its digest would, and it would be redone."""
    return dict.fromkeys(sorted(fields))


_TURN_FIELDS = in_order(ALL_FIELDS - {"traces"})


def columns_for(fields: Collection[str], scope: Scope) -> set[str]:
    """The span columns that these fields are made from. `tool_result` is the output of a TOOL span."""
    columns = {column for field in fields for column in _MADE_FROM.get(field, (field,))}
    if scope == "document":
        columns.add("documents")
    if scope in ("trace", "session") and "tool_calls" in fields:
        columns |= {"tool_name", "input"}
    return columns & {*SPAN_FIELDS, "tool_result"}


def span_records(spans: Spans, fields: Collection[str]) -> Iterator[tuple[Record, Record]]:
    """Each span of a trace, with its record."""
    sources: dict[str, None] = {}
    gather = "reference" in fields
    for span in sorted(spans, key=_order_of_ending) if gather else spans:
        record = _span_record(span, fields)
        if gather:
            own = _sources([span])
            sources |= dict.fromkeys(own)
            latest = list(itertools.islice(reversed(sources), MAX_SPAN_SOURCES))[::-1]
            record["reference"] = _distinct([*latest, *own])
        yield span, record


def document_records(span: Record, fields: Collection[str]) -> Iterator[Record]:
    shared = _span_record(span, fields)
    for document in span["documents"] or ():
        text = document.get("content")
        yield shared | {"document": text, "reference": [text] if text else None}


def trace_record(trace: Record, spans: Spans, fields: Collection[str]) -> Record:
    """The top span's columns, under the trace's totals and what its spans gathered."""
    top = next(span for span in spans if span["span_id"] == trace["top_span_id"])
    record = {name: trace[name] if name in trace else top.get(name) for name in fields if name in ALL_FIELDS}
    record |= {name: gather(spans) for name, gather in _GATHERED.items() if name in fields}
    if "query" in fields:
        record["query"] = trace["input"]
    if "conversation" in fields:
        record["conversation"] = _conversation(_last_call(spans)) or _turns(trace) or None
    return record


def session_record(traces: Sequence[tuple[Record, Spans]], fields: Collection[str]) -> Record:
    """The last turn's record, under the session's totals and what all its turns gathered."""
    rows = [trace for trace, _ in traces]
    spans = [span for _, own in traces for span in own]
    record = trace_record(*traces[-1], fields)
    record |= {name: gather(spans) for name, gather in _GATHERED.items() if name in fields}
    for name in set(TOTALS).intersection(fields):
        known = [trace[name] for trace in rows if trace[name] is not None]
        record[name] = sum(known) if known else None
    if "start_time" in fields:
        record["start_time"] = rows[0]["start_time"]
    if "status" in fields and any(trace["status"] == "ERROR" for trace in rows):
        record["status"] = "ERROR"
    if "conversation" in fields:
        record["conversation"] = [turn for trace in rows for turn in _turns(trace)] or None
    if "traces" in fields:
        record["traces"] = [trace_record(trace, own, _TURN_FIELDS) for trace, own in traces]
    return record


def gap(spans: Spans) -> str | None:
    """What is known to be missing from these spans, to explain a result or a skip."""
    found = None
    for span in spans:
        if _is_cut(span):
            return (
                f"incomplete input: the sender's SDK dropped {span['dropped_attributes']} attributes; "
                "raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
            )
        if span["lacks_content"]:
            found = "no content came with the model call; is content capture off in its library?"
    return found


def _span_record(span: Record, fields: Collection[str]) -> Record:
    record = {name: span.get(name) for name in fields}
    if "query" in fields:
        record["query"] = span["input"]
    if "conversation" in fields:
        record["conversation"] = _conversation(span) or _turns(span) or None
    if _is_cut(span):
        record |= {name: None for name in _UNSAFE_WHEN_CUT if name in fields}
    return record


def _order_of_ending(span: Record) -> tuple[object, ...]:
    """Coarse clocks make ties: then sources go first. The root goes last whatever its clock says."""
    return span["parent_id"] is None, span["end_ns"], span["kind"] not in ("RETRIEVER", "TOOL"), span["span_id"]


def _is_cut(span: Record) -> bool:
    return bool(span["dropped_attributes"]) and span["kind"] == "LLM"


def _sources(spans: Spans) -> list[str]:
    """Retrieved documents and tool results. A tool that has no span shows in the next model call's messages."""
    texts = []
    for span in spans:
        texts += [document.get("content") for document in span["documents"] or ()]
        texts += [message.get("content") for message in span["input_messages"] or () if message["role"] == "tool"]
        texts.append(span["tool_result"])
    return [text for text in texts if text]


def _conversation(span: Record) -> list[Record]:
    return [*(span.get("input_messages") or ()), *(span.get("output_messages") or ())]


def _turns(row: Record) -> list[Record]:
    said = (("user", row["input"]), ("assistant", row["output"]))
    return [{"role": role, "content": text} for role, text in said if text]


def _last_call(spans: Spans) -> Record:
    calls = [span for span in spans if span["kind"] == "LLM" and not _is_cut(span)]
    return max(calls, key=lambda span: (span["end_ns"], span["start_ns"]), default={})


def _of_last_call(column: str) -> Callable[[Spans], Any]:
    return lambda spans: _last_call(spans).get(column)


def _all(column: str) -> Callable[[Spans], Any]:
    return lambda spans: _distinct(item for span in spans for item in span[column] or ())


def _tool_calls(spans: Spans) -> Any:
    ran = ({"name": span["tool_name"], "arguments": span["input"]} for span in spans if span["kind"] == "TOOL")
    return _all("tool_calls")(spans) or _distinct(ran)


def _distinct(items: Iterable[Any]) -> list[Any] | None:
    """Parents repeat what their children recorded. Nothing at all is None, like any absent value."""
    return list({item if isinstance(item, str) else msgspec.json.encode(item): item for item in items}.values()) or None


_GATHERED: dict[str, Callable[[Spans], Any]] = {
    **{column: _of_last_call(column) for column in OF_LAST_CALL},
    "documents": _all("documents"),
    "available_tools": _all("available_tools"),
    "tool_calls": _tool_calls,
    "reference": lambda spans: _distinct(_sources(spans)),
    "spans": lambda spans: [{name: span[name] for name in SPAN_FIELDS} for span in spans],
}
