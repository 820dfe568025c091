"""Loads units from the store and makes their targets' records, the same for previews, monitors and backfills."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from spanjudge.evaluators.judge.replies import JUDGE_MARK
from spanjudge.execution.assess import Case
from spanjudge.scheduler import records
from spanjudge.scheduler.monitor_evaluator import Key, Unit
from spanjudge.scheduler.records import Record
from spanjudge.scheduler.records.results import Results
from spanjudge.scheduler.selection import spans_in
from spanjudge.storage.annotations import Scope
from spanjudge.storage.browse.annotations import concerning
from spanjudge.storage.filters import Filter
from spanjudge.storage.history import VersionKey
from spanjudge.storage.in_memory import query_spans
from spanjudge.storage.parts import excess_bytes
from spanjudge.storage.reader import Reader
from spanjudge.storage.within import Among, Within

_REPLY = '{"role":"assistant",'  # as the writer spells it
# Each model call holds the whole history. Cutting its text is far quicker than parsing it, and seldom goes wrong.
_SINCE_REPLY = f"""'[{_REPLY}' || string_split(input_messages::TEXT, ',{_REPLY}')[-1]"""

SPANS_AT_ONCE = 20_000  # in one load, unless a single unit has more
LARGE_BYTES_AT_ONCE = 128 << 20  # beyond the usual, of spans with images and the like, in a load that can be split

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
                              THEN output_messages
                              WHEN convention = 'pipecat' AND contains(input_messages::TEXT, '"tool_calls"')
                              THEN input_messages END AS agent_messages""",
    "lacks_content": "CASE WHEN awaits_logs THEN coalesce(output, tool_calls::TEXT) IS NULL END AS lacks_content",
    # The search spares nearly all histories from being parsed, which takes several times their size.
    "by_judge": f"""CASE WHEN contains(input_messages::TEXT, '{JUDGE_MARK}')
                         THEN (input_messages->>'$[0].role') = 'system'
                              AND starts_with(input_messages->>'$[0].content', '{JUDGE_MARK}') END AS by_judge""",
    "received_s": "epoch(received_at) AS received_s",
}
_ALWAYS = {"seq", "trace_id", "span_id", "session_id", "kind", "dropped_attributes", "lacks_content", "received_s"}
_FOR_TRACES = {"parent_id", "start_ns", "end_ns"}
_seq, _ids = itemgetter("seq"), itemgetter("trace_id", "span_id")
_start = itemgetter("start_ns", "span_id")

# Of the current results: for each name, scope and version, by a target's `seq` and position.
Digests = Mapping[VersionKey, Mapping[tuple[int, int | None], int]]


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
    newest_s: float = math.inf  # when the last span of a trace with no root arrived
    digests: Digests = {}


class Shape(NamedTuple):
    """What makes targets of spans. Evaluators of one shape can share their records."""

    scope: Scope
    where: Filter
    fields: frozenset[str]
    for_judge: bool = False
    own_name: str | None = None  # left out of `annotations`, or each result would change its own inputs


class TooManySpans(Exception):
    """These units are better loaded in parts."""


class StoredUnits:
    """The rows of some units, read once for several shapes whose filters have one `source`.

    Only the columns behind their fields are read.
    """

    def __init__(
        self,
        reader: Reader,
        unit: Unit,
        keys: Sequence[Key],
        shapes: Collection[Shape],
        *,
        most_spans: float = math.inf,
    ) -> None:
        self._unit, self._as_of = unit, reader.folder.inbox.progress().written_seq
        self.seqs = seqs = spans_in(reader, unit, keys)
        if len(seqs) > most_spans or (most_spans < math.inf and excess_bytes(reader, seqs).sum() > LARGE_BYTES_AT_ONCE):
            raise TooManySpans
        in_records = [shape for shape in shapes if "annotations" in shape.fields]
        reads_results = in_records or any(shape.where.results for shape in shapes)
        within: Within = concerning(reader, seqs) if reads_results else {"spans": Among(seqs)}
        self._matches = {where: f"matches{n}" for n, where in enumerate({shape.where for shape in shapes})}
        self._spans = reader.rows(self._span_query(shapes), within=within)
        if unit != "span":
            self._spans.sort(key=_start)
            self._by_trace = _grouped(self._spans, lambda span: span["trace_id"])
        whole = [shape.fields for shape in shapes if shape.scope in ("trace", "session")]
        query = _trace_query(frozenset().union(*whole))
        self._traces = reader.rows(query, within=within) if whole and self._spans else []
        self._results = Results(_result_rows(reader, within, in_records) if self._spans else [])

    def groups(self, shape: Shape, keys: Collection[Key]) -> dict[Key, TargetGroup]:
        """Those of these units that are stored and match."""
        matches = itemgetter(self._matches[shape.where])
        maker = _Maker(shape, records.in_order(shape.fields), matches, self._as_of, self._results)
        found: Iterator[TargetGroup]
        if self._unit == "span":
            found = (maker.of_span(span) for span in self._spans if matches(span) and span["seq"] in keys)
        elif self._unit == "session":
            turns = [(row, self._by_trace[row["trace_id"]]) for row in self._traces if row["session_id"] in keys]
            found = maker.of_sessions(turns)
        else:
            wanted = {id: own for id, own in self._by_trace.items() if id in keys and any(map(matches, own))}
            if shape.scope == "trace":
                found = (maker.of_trace(row, own) for row in self._traces if (own := wanted.get(row["trace_id"])))
            else:
                found = map(maker.within_trace, wanted.values())
        return {group.key: group for group in found}

    def owners(self) -> tuple[list[int], list[str], list[Key]]:
        """The `seq`, the trace and the unit of each span that was read."""
        seqs, trace_ids = list(map(_seq, self._spans)), [span["trace_id"] for span in self._spans]
        if self._unit != "session":
            return seqs, trace_ids, list(seqs if self._unit == "span" else trace_ids)
        sessions = {row["trace_id"]: row["session_id"] for row in self._traces}
        return seqs, trace_ids, [sessions.get(id, id) for id in trace_ids]

    def _span_query(self, shapes: Collection[Shape]) -> str:
        columns = _ALWAYS.union(*(records.columns_for(shape.fields, shape.scope) for shape in shapes))
        columns |= set() if self._unit == "span" else _FOR_TRACES
        columns |= {"by_judge"} if any(shape.for_judge for shape in shapes) else set()
        (source,) = {where.source for where in self._matches}
        tests = ", ".join(f"{where.sql} AS {name}" for where, name in self._matches.items())
        sql = f"SELECT {_select(columns)}, {tests} FROM {source}"
        if self._unit == "trace":
            sql += f" QUALIFY bool_or({' OR '.join(self._matches.values())}) OVER (PARTITION BY trace_id)"
        return sql


def load(
    reader: Reader,
    keys: Sequence[Key],
    *,
    unit: Unit,
    scope: Scope,
    where: Filter,
    fields: Collection[str],
    own_name: str | None = None,
    most_spans: float = math.inf,
) -> list[TargetGroup]:
    """The units that are stored and match, in the order of `keys`."""
    shape = Shape(scope, where, frozenset(fields), own_name=own_name)
    groups = StoredUnits(reader, unit, keys, [shape], most_spans=most_spans).groups(shape, set(keys))
    return [groups[key] for key in keys if key in groups]


def records_of_rows(span_rows: pa.Table, fields: Collection[str]) -> dict[str, Record]:
    """The record of each trace by its id, for spans that need not be stored."""
    columns = _select(_ALWAYS | _FOR_TRACES | records.columns_for(fields, "trace"))
    spans, traces = query_spans(span_rows, f"SELECT {columns} FROM spans", _trace_query(fields))
    by_trace, ordered = _grouped(sorted(spans, key=_start), itemgetter("trace_id")), records.in_order(fields)
    return {row["trace_id"]: records.trace_record(row, by_trace[row["trace_id"]], ordered) for row in traces}


def _select(columns: Collection[str]) -> str:
    return ", ".join(_COMPUTED.get(column, column) for column in sorted(columns))


def _trace_query(fields: Collection[str]) -> str:
    columns = {"trace_id", "session_id", "top_span_id", "has_root"} | records.trace_columns_for(fields)
    return f"SELECT {_select(columns)} FROM traces"


def _result_rows(reader: Reader, within: Within, shapes: Collection[Shape]) -> list[Record]:
    columns = f"trace_id, span_id, name, rank, seq, {', '.join(Results.FIELDS)}"
    sql = f"SELECT {columns}, NULL AS position FROM span_results"
    if any(shape.scope == "document" for shape in shapes):
        sql += f" UNION ALL SELECT {columns}, position FROM document_results"
    return reader.rows(sql, within=within) if shapes else []


@dataclass
class _Maker:
    """Makes the targets of one shape."""

    shape: Shape
    fields: Collection[str]  # in order
    matches: Callable[[Record], bool]
    as_of: int
    results: Results

    def of_span(self, span: Record) -> TargetGroup:
        return self._group(span["seq"], self._of_spans([span]), [span])

    def within_trace(self, spans: list[Record]) -> TargetGroup:
        group = self._group(spans[0]["trace_id"], self._of_spans(spans), spans)
        # Until the root is there, it may yet cease to match.
        is_partial = self.shape.where.reads_trace and all(span["parent_id"] for span in spans)
        return _without_root(group, spans) if is_partial else group

    def of_trace(self, trace: Record, spans: list[Record]) -> TargetGroup:
        record = records.trace_record(trace, spans, self.fields)
        target = self._target(record, spans, trace["trace_id"], trace["session_id"], traces=[(trace, spans)])
        group = self._group(trace["trace_id"], [target], spans)
        return group if trace["has_root"] else _without_root(group, spans)

    def of_sessions(self, traces: list[tuple[Record, list[Record]]]) -> Iterator[TargetGroup]:
        traces.sort(key=lambda pair: (pair[1][0]["start_ns"], pair[0]["trace_id"]))
        for session_id, turns in _grouped(traces, lambda pair: pair[0]["session_id"]).items():
            spans = [span for _, own in turns for span in own]
            if any(map(self.matches, spans)):
                record = records.session_record(turns, self.fields)
                yield self._group(session_id, [self._target(record, spans, None, session_id, traces=turns)], spans)

    def _of_spans(self, spans: list[Record]) -> list[Target]:
        if self.shape.scope == "document":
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
                for span in filter(self.matches, spans)
                for position, record in enumerate(records.document_records(span, self.fields))
            ]
        return [
            self._target(record, [span], span["trace_id"], span["session_id"], span["span_id"])
            for span, record in records.span_records(spans, self.fields)
            if self.matches(span)
        ]

    def _group(self, key: Key, targets: list[Target], spans: list[Record]) -> TargetGroup:
        for target in targets if "annotations" in self.fields else ():
            own = [(target.trace_id, target.span_id)] if target.span_id else map(_ids, spans)
            target.record["annotations"] = self.results.of(own, target.position, without=self.shape.own_name)
            target.former = None  # no result of format 1 was made from this field
        awaited = [span["received_s"] for span in spans if span["lacks_content"]]
        trace_ids = {span["trace_id"] for span in spans}
        return TargetGroup(key, targets, trace_ids, self.as_of, max(awaited) if awaited else None)

    def _target(
        self,
        record: Record,
        spans: list[Record],
        trace_id: str | None,
        session_id: str | None,
        span_id: str | None = None,
        *,
        traces: records.Traces = (),
    ) -> Target:
        target = Target(record, min(map(_seq, spans)), trace_id, session_id, span_id, gap=records.gap(spans))
        target.former = records.former_record(record, traces)
        target.failed = bool(traces[-1][0].get("failed")) if traces else spans[0].get("status") == "ERROR"
        # A proxy may trace such a call. Judging it would make another, without end.
        if self.shape.for_judge and any(span["by_judge"] for span in spans):
            target.refusal = "it records a call of one of spanjudge's own judges"
        return target


def _without_root(group: TargetGroup, spans: list[Record]) -> TargetGroup:
    return msgspec.structs.replace(group, partial=True, newest_s=max(span["received_s"] for span in spans))


def _grouped(items: list[Any], key: Callable[[Any], str]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
