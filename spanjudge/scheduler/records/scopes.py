"""The record of a span, a document, a trace and a session."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import msgspec

from spanjudge.scheduler.records.fields import (
    ALL_FIELDS,
    OF_LAST_CALL,
    SPAN_FIELDS,
    TOTALS,
    Record,
    Spans,
    Traces,
    in_order,
)
from spanjudge.scheduler.records.tool_calls import calls_of
from spanjudge.scheduler.records.trajectory import trajectory

# A span sees the sources that its trace had gathered by the time it ended. The cap keeps a huge trace linear.
MAX_SPAN_SOURCES = 50

# If the SDK cut a model call's attributes, what is left may end at an older turn.
_UNSAFE_WHEN_CUT = ("input", "query", "input_messages", "conversation")
_STEP_KINDS = ("LLM", "TOOL", "RETRIEVER", "EMBEDDING", "RERANKER")
_TURN_FIELDS = in_order(ALL_FIELDS - {"traces"})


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
    record |= _gathered([(trace, spans)], fields)
    if "query" in fields:
        record["query"] = trace["input"]
    if "conversation" in fields:
        record["conversation"] = _conversation(_last_call(spans)) or _turns(trace) or None
    return record


def session_record(traces: Traces, fields: Collection[str]) -> Record:
    """The last turn's record, under the session's totals and what all its turns gathered."""
    rows = [trace for trace, _ in traces]
    record = trace_record(*traces[-1], fields) | _gathered(traces, fields)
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
    if "system_prompt" in fields:
        record["system_prompt"] = _system_prompt([span])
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


def _system_prompt(spans: Spans) -> str | None:
    """Each distinct one, since the agents of a team have their own."""
    messages = (message for span in spans for message in span["input_messages"] or ())
    texts = (message.get("content") for message in messages if message["role"] in ("system", "developer"))
    return "\n\n".join(dict.fromkeys(filter(None, texts))) or None


def _conversation(span: Record) -> list[Record]:
    return [*(span.get("input_messages") or ()), *(span.get("output_messages") or ())]


def _turns(row: Record) -> list[Record]:
    said = (("user", row["input"]), ("assistant", row["output"]))
    return [{"role": role, "content": text} for role, text in said if text is not None]


def _last_call(spans: Spans) -> Record:
    calls = [span for span in spans if span["kind"] == "LLM" and not _is_cut(span)]
    return max(calls, key=lambda span: (span["end_ns"], span["start_ns"]), default={})


def _of_last_call(column: str) -> Callable[[Spans], Any]:
    return lambda spans: _last_call(spans).get(column)


def _all(column: str) -> Callable[[Spans], Any]:
    return lambda spans: _distinct(item for span in spans for item in span[column] or ())


def _step_with_most(column: str) -> Callable[[Spans], Record | None]:
    """Agents and chains hold the time of the steps within them, and often repeat their cost."""

    def find(spans: Spans) -> Record | None:
        steps = (span for span in spans if span[column] and span["parent_id"])
        top = max(steps, key=lambda span: (span["kind"] in _STEP_KINDS, span[column]), default=None)
        return top and {key: top[key] for key in ("name", "span_id", column)}

    return find


def _gathered(traces: Traces, fields: Collection[str]) -> Record:
    spans = [span for _, own in traces for span in own]
    record = {name: gather(spans) for name, gather in _GATHERED.items() if name in fields}
    if "tool_calls" in fields:
        calls = [call.as_record() for call in calls_of([own for _, own in traces])]
        # With content capture off, nothing shows that there were none.
        record["tool_calls"] = calls or (None if any(_hides_its_reply(span) for span in spans) else [])
    if "trajectory" in fields:
        record["trajectory"] = trajectory(traces)
    return record


def _hides_its_reply(span: Record) -> bool:
    return bool(span["lacks_content"]) and span["status"] != "ERROR"


def _distinct(items: Iterable[Any]) -> list[Any] | None:
    """Parents repeat what their children recorded. Nothing at all is None, like any absent value."""
    return list({item if isinstance(item, str) else msgspec.json.encode(item): item for item in items}.values()) or None


_GATHERED: dict[str, Callable[[Spans], Any]] = {
    **{column: _of_last_call(column) for column in OF_LAST_CALL},
    "documents": _all("documents"),
    "available_tools": _all("available_tools"),
    "reference": lambda spans: _distinct(_sources(spans)),
    "system_prompt": _system_prompt,
    "slowest_step": _step_with_most("duration_ms"),
    "costliest_step": _step_with_most("cost_usd"),
    "spans": lambda spans: [{name: span[name] for name in SPAN_FIELDS} for span in spans],
}
