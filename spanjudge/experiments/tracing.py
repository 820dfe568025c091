"""A trace for each task run, in a project that monitors pass over.

Where the application traces with the OpenTelemetry SDK, the run is an SDK span, and the spans that the task starts
beneath it are collected too, with their log events. Where it does not, there is nothing to collect, and the one span is
written straight as OTLP, at a tenth of the cost. The global providers are never replaced.
"""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from spanjudge.experiments.database import to_json
from spanjudge.experiments.runs import Run
from spanjudge.storage.inbox import Entry
from spanjudge.storage.schema import PROJECT_KEY
from spanjudge.text import well_formed

if TYPE_CHECKING or find_spec("opentelemetry.logs"):
    from opentelemetry import logs
    from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
    from opentelemetry.sdk.logs import LoggerProvider, LogRecordProcessor, ReadableLogRecord, ReadWriteLogRecord
else:  # their names before OpenTelemetry 1.46
    from opentelemetry import _logs as logs
    from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
    from opentelemetry.sdk._logs import LoggerProvider, LogRecordProcessor, ReadableLogRecord, ReadWriteLogRecord

PROJECT = "spanjudge-experiments"
TRACED_KEY = "spanjudge.traced"  # on a run's span, if the spans beneath it were collected

_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


@dataclass(slots=True)
class _Gathered:
    spans: list[ReadableSpan] = field(default_factory=list)
    events: list[bytes] = field(default_factory=list)  # as OTLP requests; some libraries send the messages so


class _Collector(SpanProcessor, LogRecordProcessor):
    """Gathers the spans of runs that are under way. A provider cannot drop a processor, so one serves for good."""

    def __init__(self) -> None:
        self.traces: dict[int, _Gathered] = {}
        self._providers: WeakSet[TracerProvider | LoggerProvider] = WeakSet()

    def watch(self, provider: TracerProvider | LoggerProvider) -> None:
        if provider not in self._providers:
            self._providers.add(provider)
            if isinstance(provider, TracerProvider):
                provider.add_span_processor(self)
            else:
                provider.add_log_record_processor(self)

    def on_start(self, span: Span, parent_context: context.Context | None = None) -> None:
        if span.context.trace_id in self.traces:
            span.set_attribute(PROJECT_KEY, PROJECT)  # for the copy that the application's own exporter sends

    def on_end(self, span: ReadableSpan) -> None:
        if gathered := self.traces.get(span.context.trace_id):
            gathered.spans.append(span)

    def on_emit(self, log_record: ReadWriteLogRecord) -> None:
        record = log_record.log_record
        is_event = record.event_name or "event.name" in (record.attributes or ())
        if is_event and (gathered := self.traces.get(record.trace_id or 0)):
            event = ReadableLogRecord(record, Resource.get_empty(), log_record.instrumentation_scope)
            with suppress(Exception):  # a body that OTLP cannot hold, which no monitor would get either
                gathered.events.append(encode_logs([event]).SerializeToString())

    def shutdown(self, *_: Any, **__: Any) -> None:
        """It holds nothing back."""


class _OwnIds(RandomIdGenerator):
    """Tasks often seed the shared generator, which would repeat ids."""

    def __init__(self) -> None:
        self._random = random.Random()

    def generate_trace_id(self) -> int:
        return self._random.getrandbits(128) or 1

    def generate_span_id(self) -> int:
        return self._random.getrandbits(64) or 1


_collector = _Collector()


@dataclass(slots=True)
class _PlainSpan:
    run: Run
    ids: trace.SpanContext
    start_ns: int
    end_ns: int


class Tracing:
    """Holds each run's spans for `read`, and with `to_store` for `take`."""

    def __init__(self, name: str, experiment_id: str, provider: Any = None, *, to_store: bool) -> None:
        self._name, self._experiment_id = well_formed(name), experiment_id
        self._ended: dict[str, _Gathered | _PlainSpan] = {}
        self._unread: dict[str, _Gathered] = {}
        self._ids, self._to_store, self.gathers_spans = _OwnIds(), to_store, False
        if isinstance(provider := provider or trace.get_tracer_provider(), TracerProvider):
            # A provider of our own, so that the application's sampler drops no run.
            own = TracerProvider(ALWAYS_ON, provider.resource, shutdown_on_exit=False, id_generator=self._ids)
            _collector.watch(own)
            _collector.watch(provider)
            if isinstance(of_logs := logs.get_logger_provider(), LoggerProvider):
                _collector.watch(of_logs)
            self._tracer, self.gathers_spans = own.get_tracer("spanjudge"), True

    def span(self, run: Run) -> AbstractContextManager[None]:
        """To enter in the task's thread. It sees the run's output on exit."""
        return self._sdk_span(run) if self.gathers_spans else self._plain_span(run) if self._to_store else nullcontext()

    def has_spans(self, run: Run) -> bool:
        return run.id in self._unread

    def read(self, runs: Sequence[Run]) -> list[Entry]:
        """The spans that were collected for these runs, for their evaluators."""
        return self._entries([self._unread[run.id] for run in runs if run.id in self._unread])

    def release(self, run: Run) -> None:
        """Its evaluators are done."""
        self._unread.pop(run.id, None)

    def take(self, runs: Sequence[Run]) -> list[Entry]:
        """The spans of these runs that have not been taken yet, for the inbox."""
        return self._entries([each for run in runs if (each := self._ended.pop(run.id, None))])

    def _entries(self, ended: Sequence[_Gathered | _PlainSpan]) -> list[Entry]:
        """A request of spans if there are any, and then one of log events if there are any."""
        if not ended:
            return []
        spans = [span for each in ended if isinstance(each, _Gathered) for span in each.spans]
        events = [event for each in ended if isinstance(each, _Gathered) for event in each.events]
        plain = [each for each in ended if isinstance(each, _PlainSpan)]
        request = encode_spans(spans)
        self._add_plain(request, plain)
        for group in request.resource_spans:
            attributes = group.resource.attributes
            project = next((each for each in attributes if each.key == PROJECT_KEY), None)
            (project or attributes.add(key=PROJECT_KEY)).value.string_value = PROJECT
        entries = [Entry("spans", "protobuf", request.SerializeToString(), len(spans) + len(plain))]
        if events:  # protobuf messages merge when they are joined
            entries.append(Entry("logs", "protobuf", b"".join(events), len(events)))
        return entries

    @contextmanager
    def _sdk_span(self, run: Run) -> Iterator[None]:
        with self._tracer.start_as_current_span(self._name, context.Context(), end_on_exit=False) as span:
            trace_id = span.get_span_context().trace_id
            gathered = _collector.traces[trace_id] = _Gathered()
            try:
                yield
                span.set_attributes({**self._attributes(run), TRACED_KEY: True})
                span.set_status(trace.StatusCode.ERROR if run.error else trace.StatusCode.OK, _error(run) or None)
                span.end()
            finally:
                del _collector.traces[trace_id]
        run.trace_id, self._unread[run.id] = f"{trace_id:032x}", gathered
        if self._to_store:
            self._ended[run.id] = gathered

    @contextmanager
    def _plain_span(self, run: Run) -> Iterator[None]:
        ids = trace.SpanContext(self._ids.generate_trace_id(), self._ids.generate_span_id(), False, _SAMPLED)
        token, start_ns = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(ids))), time.time_ns()
        try:
            yield
        finally:
            context.detach(token)
        run.trace_id, self._ended[run.id] = f"{ids.trace_id:032x}", _PlainSpan(run, ids, start_ns, time.time_ns())

    def _add_plain(self, request: ExportTraceServiceRequest, plain: list[_PlainSpan]) -> None:
        spans = request.resource_spans.add().scope_spans.add(scope={"name": "spanjudge"}).spans
        for each in plain:
            span = spans.add(
                name=self._name,
                trace_id=each.ids.trace_id.to_bytes(16),
                span_id=each.ids.span_id.to_bytes(8),
                start_time_unix_nano=each.start_ns,
                end_time_unix_nano=each.end_ns,
            )
            span.status.code = Status.STATUS_CODE_ERROR if each.run.error else Status.STATUS_CODE_OK
            span.status.message = _error(each.run)
            for key, value in self._attributes(each.run).items():
                span.attributes.add(key=key).value.string_value = value

    def _attributes(self, run: Run) -> dict[str, str]:
        attributes = {
            "openinference.span.kind": "CHAIN",
            "spanjudge.experiment_id": self._experiment_id,
            "spanjudge.run_id": run.id,
            "input.value": _text(run.example.input),
        }
        return attributes if run.output is None else attributes | {"output.value": _text(run.output)}


def _text(value: object) -> str:
    return well_formed(value) if isinstance(value, str) else to_json(value)


def _error(run: Run) -> str:
    return well_formed(run.error or "")
