"""More than the server can take, and requests made to cost more than they are worth."""

import gzip
import threading
from contextlib import closing

import grpc
import psutil
import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult

from benchmarks import overload
from spanjudge.collector.grpc_receiver import READS_AT_ONCE, SERVICES, SLOW_READS_AT_ONCE
from tests.otlp import request, span
from tests.project import Project
from tests.scheduler.configs import configure
from tests.server import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with closing(Project(tmp_path_factory.mktemp("load"))) as project:
        configure(project, scope="trace", where="name = 'burst'", quiet="100ms", max_wait="500ms")
        yield project, project.serve(env={"SPANJUDGE_DATA": ".spanjudge", "SPANJUDGE_CONFIG": "spanjudge.yaml"})


def test_stalled_grpc_calls_do_not_hold_up_the_others(served):
    _, server = served
    method, over = f"/{SERVICES['spans']}/Export", threading.Event()

    def nothing_yet():
        over.wait()
        yield from ()

    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        stalled = [
            channel.stream_unary(method).future(nothing_yet()) for _ in range(SLOW_READS_AT_ONCE + READS_AT_ONCE)
        ]
        try:
            channel.unary_unary(method)(request(span()), timeout=10)  # the stock exporters' patience
            eventually(lambda: sum(call.done() for call in stalled) >= READS_AT_ONCE, timeout_s=10)
            assert [call.code() for call in stalled if call.done()] == [grpc.StatusCode.UNAVAILABLE] * READS_AT_ONCE
        finally:
            over.set()


def test_requests_past_a_limit_are_refused_under_a_memory_cap(served):
    _, server = served
    front, json = psutil.Process(server.process.pid), {"Content-Type": "application/json"}
    front.rlimit(psutil.RLIMIT_DATA, (front.memory_info().data + (400 << 20), psutil.RLIM_INFINITY))
    nested = b'{"arrayValue":{"values":[' * 100_000 + b"]}}" * 100_000
    nested = b'{"resourceSpans":[{"resource":{"attributes":[{"key":"k","value":%b}]}}]}' % nested
    requests = {
        "larger than 64 MiB": (gzip.compress(bytes(16 << 20)) * 256, json | {"Content-Encoding": "gzip"}),
        "send smaller batches": (b"", json | {"Content-Length": str(1 << 40)}),
        "nested": (nested, json),
        "nearly empty parts": (b"\x0a\x00" * 20_000_000, {"Content-Type": "application/x-protobuf"}),
    }
    for reason, (body, headers) in requests.items():
        status, reply = server.request("POST", "/v1/traces", body, headers)
        assert (status in (400, 413), reason.encode() in reply) == (True, True), reply

    server.export(request(span()))


def test_of_a_burst_from_the_stock_sdk_all_that_the_sdk_did_not_drop_is_stored_and_judged(served):
    project, server = served
    delivered = []

    class Counting(OTLPSpanExporter):
        def export(self, spans):
            result = super().export(spans)
            delivered.append((result, len(spans)))
            return result

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Counting(endpoint=f"{server.url}/v1/traces")))
    tracer = provider.get_tracer("burst")
    with tracer.start_as_current_span("a root that never ends", end_on_exit=False):
        for _ in range(10_000):
            tracer.start_span("burst").end()
    provider.shutdown()

    assert {result for result, _ in delivered} == {SpanExportResult.SUCCESS}
    assert project.sql("SELECT span_count FROM traces WHERE span_count > 1") == [(sum(n for _, n in delivered),)]
    eventually(lambda: project.sql("SELECT scope, metadata->>'partial' FROM annotations") == [("trace", "true")])


def test_under_a_flood_exactly_what_was_acknowledged_is_stored():
    figures = overload.run(seconds=0.3, connections=10)

    assert figures["spans acknowledged, and all stored"] >= 10 * overload.SPANS_PER_BODY
