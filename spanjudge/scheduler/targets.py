"""Loads units from the store and makes their targets' records, the same for previews, monitors and backfills."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import msgspec

from spanjudge.evaluators.judge.replies import JUDGE_MARK
from spanjudge.execution.assess import Case
from spanjudge.scheduler import records
from spanjudge.scheduler.monitor_evaluator import Key, Unit
from spanjudge.scheduler.records import Record
from spanjudge.scheduler.selection import spans_in
from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import Filter
from spanjudge.storage.parts import large_bytes
from spanjudge.storage.reader import Among, Reader, Within
from spanjudge.store import Store

_REPLY = '{"role":"assistant",'  # as the writer spells it
# Each model call holds the whole history. Cutting its text is far quicker than parsing it, and seldom goes wrong.
_SINCE_REPLY = f"""'[{_REPLY}' || string_split(input_messages::TEXT, ',{_REPLY}')[-1]"""

LARGE_BYTES_AT_ONCE = 128 << 20  # of spans with images and the like, in a load that can be split

_COMPUTED = {
    **{
        time: f"strftime({time} AT TIME ZONE 'UTC', '{records.INSTANT}') AS {time}"
        for time in ("start_time", "end_time")
    },
    "tool_result": "CASE WHEN kind = 'TOOL' THEN output END AS tool_result",
    "latest_messages": f"""(CASE WHEN kind = 'LLM' AND contains({_SINCE_REPLY}, '"role":"tool"')
                                 THEN if(json_valid({_SINCE_REPLY}), {_SINCE_REPLY}, input_messages::TEXT)
                            END)::JSON AS latest_messages""",
    "agent_messages": """CASE WHEN kind IN ('AGENT', 'CHAIN') AND contains(output_messages::TEXT, '"tool_calls"')
                              THEN output_messages END AS agent_messages""",
    "lacks_content": "CASE WHEN awaits_logs THEN coalesce(output, tool_calls::TEXT) IS NULL END AS lacks_content",
    "by_judge": f"""(input_messages->>'$[0].role') = 'system'
                    AND starts_with(input_messages->>'$[0].content', '{JUDGE_MARK}') AS by_judge""",
    "received_s": "epoch(received_at) AS received_s",
}
_ALWAYS = {"seq", "trace_id", "span_id", "session_id", "kind", "dropped_attributes", "lacks_content", "received_s"}
_FOR_TRACES = {"parent_id", "start_ns", "end_ns"}


class Target(msgspec.Struct, gc=False):
    record: Record
    seq: int  # of its first span
    trace_id: str | None
    session_id: str | None
    span_id: str | None = None
    position: int | None = None
    gap: str | None = None  # what is known to be missing from it
    refusal: str | None = None  # why no judge may see it
    failed: bool = False  # it has no output because the application failed
    former: Record | None = None  # the record as results of data format 1 were made from it, if that differs

    def case(self, group: "TargetGroup", known: int | None = None) -> Case:
        """`known` is the digest of its current result."""
        return Case(self.record, group.partial, known, self.refusal, self.failed, self.former)


class TargetGroup(msgspec.Struct, gc=False):
    """One unit as it is stored now."""

    key: Key
    targets: list[Target]
    trace_ids: Collection[str]
    as_of: int
    content_due_s: float | None  # when a span arrived whose content may yet come as logs
    partial: bool = False  # a trace with no root; the live evaluator also sets it for what never went quiet


class TooManySpans(Exception):
    """These units are better loaded in parts."""


def load(
    reader: Reader,
    keys: Sequence[Key],
    *,
    unit: Unit,
    scope: Scope,
    where: Filter,
    fields: Collection[str],
    for_judge: bool = False,
    most_spans: float = math.inf,
) -> list[TargetGroup]:
    """The units that are stored and match, in the order of `keys`. Only the columns behind `fields` are read."""
    as_of = reader.folder.inbox.progress().written_seq
    seqs = spans_in(reader, unit, keys)
    if len(seqs) > most_spans or (most_spans < math.inf and large_bytes(reader, seqs) > LARGE_BYTES_AT_ONCE):
        raise TooManySpans
    within: Within = {"spans": Among(seqs)}
    fields = records.in_order(fields)
    columns = _ALWAYS | records.columns_for(fields, scope) | (set() if unit == "span" else _FOR_TRACES)
    columns |= {"by_judge"} if for_judge else set()
    sql = f"SELECT {_select(columns)}, {where.sql} AS matches FROM {where.source}"
    if unit == "trace":
        sql += " QUALIFY bool_or(matches) OVER (PARTITION BY trace_id)"
    spans = reader.rows(sql, within=within)
    found: Iterator[TargetGroup]
    if unit == "span":
        found = (
            _loaded(span["seq"], _of_spans([span], scope, fields), [span], as_of) for span in spans if span["matches"]
        )
    else:
        spans.sort(key=lambda span: (span["start_ns"], span["span_id"]))
        by_trace = _grouped(spans, lambda span: span["trace_id"])
        if scope in ("span", "document"):
            found = (_within_trace(own, scope, where, fields, as_of) for own in by_trace.values())
        else:
            rows = _trace_rows(reader, within, fields) if by_trace else []
            traces = [(row, by_trace[row["trace_id"]]) for row in rows if row["trace_id"] in by_trace]
            found = (_of_traces if scope == "trace" else _of_sessions)(traces, fields, as_of)
    units = {loaded.key: loaded for loaded in found}
    return [units[key] for key in keys if key in units]


def trace_records(store: Store, spans: Filter, limit: int | None) -> Iterator[Record]:
    """The records of the traces that have a matching span, oldest first, as a trace-scope monitor sees them."""
    store.writer.catch_up()
    sql = f"SELECT trace_id FROM {spans.source} WHERE {spans.sql} GROUP BY trace_id ORDER BY min(seq) LIMIT $limit"
    keys = store.reader.table(sql, {"limit": limit})["trace_id"].to_pylist()
    fields = records.ALL_FIELDS - {"traces", "spans"}
    for start in range(0, len(keys), 500):
        some = keys[start : start + 500]
        for loaded in load(store.reader, some, unit="trace", scope="trace", where=Filter(), fields=fields):
            yield loaded.targets[0].record


def _select(columns: Collection[str]) -> str:
    return ", ".join(_COMPUTED.get(column, column) for column in sorted(columns))


def _trace_rows(reader: Reader, within: Within, fields: Collection[str]) -> list[Record]:
    columns = {"trace_id", "session_id", "top_span_id", "has_root"} | records.trace_columns_for(fields)
    return reader.rows(f"SELECT {_select(columns)} FROM traces", within=within)


def _of_spans(spans: list[Record], scope: Scope, fields: Collection[str]) -> list[Target]:
    if scope == "document":
        return [
            Target(
                record,
                span["seq"],
                span["trace_id"],
                span["session_id"],
                span["span_id"],
                position,
                former=records.former_record(record, ()),
            )
            for span in spans
            if span["matches"]
            for position, record in enumerate(records.document_records(span, fields))
        ]
    return [
        _target(record, [span], span["trace_id"], span["session_id"], span["span_id"])
        for span, record in records.span_records(spans, fields)
        if span["matches"]
    ]


def _within_trace(spans: list[Record], scope: Scope, where: Filter, fields: Collection[str], as_of: int) -> TargetGroup:
    loaded = _loaded(spans[0]["trace_id"], _of_spans(spans, scope, fields), spans, as_of)
    loaded.partial = where.reads_trace and all(span["parent_id"] for span in spans)  # it may yet cease to match
    return loaded


def _of_traces(traces: list[tuple[Record, list[Record]]], fields: Collection[str], as_of: int) -> Iterator[TargetGroup]:
    for trace, spans in traces:
        record = records.trace_record(trace, spans, fields)
        target = _target(record, spans, trace["trace_id"], trace["session_id"], traces=[(trace, spans)])
        loaded = _loaded(trace["trace_id"], [target], spans, as_of)
        loaded.partial = not trace["has_root"]
        yield loaded


def _of_sessions(
    traces: list[tuple[Record, list[Record]]], fields: Collection[str], as_of: int
) -> Iterator[TargetGroup]:
    traces.sort(key=lambda pair: (pair[1][0]["start_ns"], pair[0]["trace_id"]))
    for session_id, turns in _grouped(traces, lambda pair: pair[0]["session_id"]).items():
        spans = [span for _, own in turns for span in own]
        if any(span["matches"] for span in spans):
            record = records.session_record(turns, fields)
            yield _loaded(session_id, [_target(record, spans, None, session_id, traces=turns)], spans, as_of)


def _loaded(key: Key, targets: list[Target], spans: list[Record], as_of: int) -> TargetGroup:
    awaited = [span["received_s"] for span in spans if span["lacks_content"]]
    return TargetGroup(key, targets, {span["trace_id"] for span in spans}, as_of, max(awaited) if awaited else None)


def _target(
    record: Record,
    spans: list[Record],
    trace_id: str | None,
    session_id: str | None,
    span_id: str | None = None,
    *,
    traces: records.Traces = (),
) -> Target:
    target = Target(record, spans[0]["seq"], trace_id, session_id, span_id, gap=records.gap(spans))
    target.former = records.former_record(record, traces)
    target.failed = bool(traces and traces[-1][0].get("failed"))
    for span in spans:
        target.seq = min(target.seq, span["seq"])
        if span.get("by_judge"):  # as a proxy may trace it; judging it would make another, without end
            target.refusal = "it records a call of one of spanjudge's own judges"
    return target


def _grouped(items: list[Any], key: Callable[[Any], str]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
