"""Exports each stored result as a `gen_ai.evaluation.result` event, at least once and in order."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, LogRecord

from spanjudge.alerts.forwarding.spec import ForwardSpec
from spanjudge.alerts.posting import Undelivered, post
from spanjudge.collector.evaluations import EVENT
from spanjudge.scheduler.state import State
from spanjudge.scheduler.timer import Timer
from spanjudge.storage.annotations import FROM_EVENT
from spanjudge.storage.history import read_history
from spanjudge.storage.instance import instance_id
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.sqlite import as_json
from spanjudge.storage.within import Between
from spanjudge.text import as_hex_id

FORWARD_EVERY_S = 1
BATCH_ROWS = 500
MAX_TEXT_CHARS = 2_000  # keeps a request under the 4 MiB that receivers commonly take
MAX_REASON_CHARS = 300
NEVER_ACCEPTED = (400, 413)

log = logging.getLogger(__name__)


class _Batch(NamedTuple):
    rows: Sequence[Row]
    mark_sent: Callable[[], None]


class Forwarder:
    """A new one starts with the results that are stored next; after a restart it goes on where it stopped."""

    def __init__(self, reader: Reader, state: State, spec: ForwardSpec) -> None:
        self._reader, self._state, self._spec = reader, state, spec
        self._failures, self._pause = 0, Timer(state.folder.inbox.clock)
        self._instance_id = instance_id(state.folder.path)
        if state.forwarded.get() is None:
            state.forwarded.set(state.folder.inbox.progress().written_seq)

    async def step(self) -> None:
        """Send all that is new, unless the endpoint failed a moment ago."""
        while not self._pause.running and (batch := await asyncio.to_thread(self._next_batch)):
            try:
                refused, why = await self._send(list(filter(_is_forwarded, batch.rows)))
            except Undelivered as error:
                log.warning("forward: %s", error)
                self._state.forward_error.set(str(error))
                self._failures += 1
                self._pause.start(error.pause_s(self._failures))
                return
            problem = f"{refused:,} results were refused, and left out: {why}" if refused else None
            if refused:
                log.warning("forward: %d results were refused", refused)  # the reason may quote them
                await asyncio.to_thread(self._state.folder.inbox.put, [], {"results_not_forwarded": refused})
            self._failures = 0
            batch.mark_sent()
            self._state.forward_error.set(problem)

    async def _send(self, results: Sequence[Row]) -> tuple[int, str]:
        """Returns how many were refused for good, and why. OTLP forbids sending those again."""
        if not results:
            return 0, ""
        try:
            reply = await post(self._spec.url, await asyncio.to_thread(self._request, results), self._spec.headers())
            rejection = ExportLogsServiceResponse.FromString(reply).partial_success
        except Undelivered as error:
            if error.status not in NEVER_ACCEPTED:
                raise
            return len(results), str(error)
        except DecodeError:  # accepted, by a server that answers in its own way
            return 0, ""
        why = rejection.error_message[:MAX_REASON_CHARS] or "the server gave no reason"
        return min(max(rejection.rejected_log_records, 0), len(results)), why

    def _next_batch(self) -> _Batch | None:
        """A trial's results are withheld until it is adopted. No run stores them again, so they are sent then."""
        state = self._state
        trials = set(map(as_json, read_history(state.folder.path).unadopted_trials()))
        for trial, (first, last) in state.withheld.items():
            if trial not in trials:
                rows = self._rows(Between(first, last), "name = ? AND scope = ? AND version = ?", json.loads(trial))
                rest = (rows[-1]["seq"] + 1, last) if len(rows) == BATCH_ROWS else None
                return _Batch(rows, partial(state.withheld.set, rest, trial))
        if not (rows := self._rows(Between((state.forwarded.get() or 0) + 1))):
            return None
        trial_of = {row["seq"]: as_json((row["name"], row["scope"], row["version"])) for row in rows}
        for trial in trials.intersection(trial_of.values()):
            seqs = [*(state.withheld.get(trial) or ()), *(seq for seq, own in trial_of.items() if own == trial)]
            state.withheld.set((min(seqs), max(seqs)), trial)
        adopted = [row for row in rows if trial_of[row["seq"]] not in trials and not row["imported"]]
        return _Batch(adopted, partial(state.forwarded.set, rows[-1]["seq"]))

    def _rows(self, among: Between, condition: str = "true", values: Sequence[str] = ()) -> list[Row]:
        if not self._reader.may_have("annotations", among):
            return []
        return self._reader.rows(
            f"""SELECT * EXCLUDE (metadata, received_at, explanation), epoch_ns(received_at) AS time_ns,
                       left(explanation, {MAX_TEXT_CHARS}) AS explanation
                FROM annotation_rows WHERE {condition} ORDER BY seq LIMIT {BATCH_ROWS}""",
            values,
            within={"annotations": among},
        )

    def _request(self, results: Sequence[Row]) -> bytes:
        spans = self._judged_spans(results)
        events = [
            _event(row, self._instance_id, *spans.get(row["seq"], (row["trace_id"], row["span_id"]))) for row in results
        ]
        request = ExportLogsServiceRequest()
        sender = request.resource_logs.add()
        sender.resource.attributes.extend(_pairs({"service.name": "spanjudge"}))
        sender.scope_logs.add(log_records=events).scope.name = "spanjudge"
        return request.SerializeToString()

    def _judged_spans(self, rows: Sequence[Row]) -> dict[int, tuple[str, str]]:
        """By row, both ids where it has only one: a trace's root, or the trace of a span that was named alone."""
        rows = [row for row in rows if (row["trace_id"] is None) != (row["span_id"] is None)]
        if not rows:
            return {}
        schema = pa.schema([("row_seq", pa.int64()), ("id", pa.string())])
        wanted = pa.table([[row["seq"] for row in rows], [row["trace_id"] or row["span_id"] for row in rows]], schema)
        found = self._reader.rows(
            """SELECT row_seq, trace_id, span_id FROM wanted JOIN span_rows ON id = trace_id WHERE parent_id IS NULL
               UNION ALL SELECT row_seq, trace_id, span_id FROM wanted JOIN span_rows ON id = span_id""",
            given={"wanted": wanted},
            within={"spans": Between(min(row["target_seq"] or 0 for row in rows))},
        )
        return {row["row_seq"]: (row["trace_id"], row["span_id"]) for row in found}


def _is_forwarded(row: Row) -> bool:
    """What came as an event is not sent on, or two servers that forward to each other would never stop."""
    return row["status"] != "skipped" and not row["identifier"].startswith(FROM_EVENT)


def _event(row: Row, sender: str, trace_id: str | None, span_id: str | None) -> LogRecord:
    attributes = {
        "gen_ai.evaluation.name": row["name"],
        "gen_ai.evaluation.score.value": row["score"],
        "gen_ai.evaluation.score.label": row["label"] and row["label"][:MAX_TEXT_CHARS],
        "gen_ai.evaluation.explanation": row["explanation"],
        "error.type": "_OTHER" if row["status"] == "error" else None,
        "session.id": row["session_id"],
        "log.record.uid": f"spanjudge-{row['seq']}",  # the same when it is sent again
        "spanjudge.instance": sender,
        **{f"spanjudge.{name}": row[name] for name in ("version", "scope", "position", "annotator", "monitor")},
    }
    return LogRecord(
        event_name=EVENT,
        time_unix_nano=row["time_ns"],
        observed_time_unix_nano=row["time_ns"],
        severity_number=SEVERITY_NUMBER_INFO,
        trace_id=_id_bytes(trace_id, 16),
        span_id=_id_bytes(span_id, 8),
        attributes=_pairs(attributes),
    )


def _id_bytes(id: str | None, size: int) -> bytes:
    """A result from outside may give any text as an id. OTLP cannot carry that, so its event goes without."""
    digits = as_hex_id(id or "") or ""
    return bytes.fromhex(digits) if len(digits) == 2 * size else b""


def _pairs(attributes: Mapping[str, str | float | None]) -> list[KeyValue]:
    def wrapped(value: str | float) -> AnyValue:
        if isinstance(value, str):
            return AnyValue(string_value=value)
        return AnyValue(int_value=value) if isinstance(value, int) else AnyValue(double_value=value)

    return [KeyValue(key=key, value=wrapped(value)) for key, value in attributes.items() if value is not None]
