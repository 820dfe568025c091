"""Records as data format 1 had them, when tool calls had no outcome and there were fewer fields.

A result is stored with a digest of its inputs. One made from this form stays current, and is not paid for again.
"""

from spanjudge.scheduler.records.fields import Record, Traces
from spanjudge.scheduler.records.tool_calls import Call, calls_of

_ADDED = ("trajectory", "system_prompt", "slowest_step", "costliest_step")
CHANGED = ("tool_calls", "traces", *_ADDED)


def former_record(record: Record, traces: Traces) -> Record | None:
    """The former record of a trace or session, or of a span if `traces` is empty. None if no field has changed."""
    if record.keys().isdisjoint(CHANGED if traces else _ADDED):
        return None
    former = {name: value for name, value in record.items() if name not in _ADDED}
    if traces and "tool_calls" in record:
        former["tool_calls"] = _former_calls(record["tool_calls"], traces)
    if traces and record.get("traces"):
        former["traces"] = [former_record(turn, [own]) for turn, own in zip(record["traces"], traces, strict=True)]
    return former


def _former_calls(calls: list[Record] | None, traces: Traces) -> list[Record] | None:
    if not calls:
        return None
    if any(span["tool_calls"] for _, spans in traces for span in spans):
        return [{"name": call["name"], "arguments": call["arguments"], "id": call["id"]} for call in calls]
    return list(map(_former_run, calls_of([spans for _, spans in traces])))


def _former_run(call: Call) -> Record:
    return {"name": call.name, "arguments": call.span["input"]}
