"""One contract, over gRPC, HTTP with protobuf and HTTP with JSON."""

import asyncio
import gzip
import json
import socket
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter as GrpcMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcSpanExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter as HttpMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricExportResult
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from spanjudge.collector.compression import zstd
from spanjudge.collector.grpc_receiver import start_grpc
from spanjudge.collector.intake import Intake
from spanjudge.errors import SpanjudgeError, StorageUnavailable
from spanjudge.storage.inbox import Inbox
from tests.collector.receivers import CONTENT_TYPES, TRANSPORTS, running
from tests.otlp import as_json, log_record, logs_request, request, span

try:
    from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter as GrpcLogExporter
    from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter as HttpLogExporter
    from opentelemetry.logs import LogRecord
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
except ImportError:  # their names before OpenTelemetry 1.46
    from opentelemetry._logs import LogRecord
    from opentelemetry.exporter.otlp.proto.grpc._log_exporter import OTLPLogExporter as GrpcLogExporter
    from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter as HttpLogExporter
    from opentelemetry.sdk._logs import LoggerProvider
    from opentelemetry.sdk._logs.export import SimpleLogRecordProcessor

MIB = 1 << 20
each_transport = pytest.mark.parametrize("transport", TRANSPORTS)
each_compression = pytest.mark.parametrize(
    ("compression", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)]
)


@pytest.fixture
def server(tmp_path):
    with running(tmp_path) as receivers:
        yield receivers


def exporters(server, transport, compression):
    if transport == "grpc":
        options = {"endpoint": f"127.0.0.1:{server.grpc_port}", "insecure": True}
        options["compression"] = grpc.Compression[compression]
        return GrpcSpanExporter(**options), GrpcLogExporter(**options)
    url, compression = f"http://127.0.0.1:{server.http_port}/v1", Compression[compression]
    return (
        HttpSpanExporter(f"{url}/traces", compression=compression),
        HttpLogExporter(f"{url}/logs", compression=compression),
    )


@pytest.mark.parametrize("compression", ["NoCompression", "Gzip", "Deflate"])
@pytest.mark.parametrize("transport", ["grpc", "protobuf"])
def test_the_stock_exporters_deliver_spans_and_logs(server, transport, compression):
    span_exporter, log_exporter = exporters(server, transport, compression)
    traces, logs = TracerProvider(resource=Resource({"service.name": "shop"})), LoggerProvider()
    traces.add_span_processor(SimpleSpanProcessor(span_exporter))
    logs.add_log_record_processor(SimpleLogRecordProcessor(log_exporter))
    with traces.get_tracer("shop").start_as_current_span("chat", attributes={"answer": 42}) as sent:
        logs.get_logger("shop").emit(LogRecord(event_name="gen_ai.user.message", body={"content": "Hi"}))
    traces.shutdown()
    logs.shutdown()

    ((stored,), (record,)) = server.spans(), server.logs()
    assert (stored["project"], stored["name"], stored["attributes"]) == ("shop", "chat", '{"answer":42}')
    assert stored["span_id"] == record["span_id"] == f"{sent.get_span_context().span_id:016x}"
    assert record["input"] == "Hi"


def test_metrics_are_accepted_and_dropped(server):
    meters = MeterProvider([reader := InMemoryMetricReader()])
    meters.get_meter("shop").create_counter("orders").add(1)
    metrics = reader.get_metrics_data()
    for exporter in (
        GrpcMetricExporter(f"127.0.0.1:{server.grpc_port}", insecure=True),
        HttpMetricExporter(f"http://127.0.0.1:{server.http_port}/v1/metrics"),
    ):
        assert exporter.export(metrics) is MetricExportResult.SUCCESS
        exporter.shutdown()

    assert server.post(b'{"resourceMetrics": []}', "application/json", path="/v1/metrics").json() == {}
    assert server.inbox.read(after=0, max_bytes=MIB) == []


@each_transport
def test_an_acknowledged_span_is_in_the_inbox(server, transport):
    answer = server.export(transport, request(span("first"), span("second")))

    assert answer.outcome == "ok"
    assert not answer.reply.HasField("partial_success")
    assert [row["name"] for row in server.spans()] == ["first", "second"]
    assert server.inbox.counters() == {"spans_received": 2}


@each_transport
def test_an_empty_request_is_a_success(server, transport):
    assert server.export(transport, b"").outcome == "ok"
    assert server.spans() == []


@each_transport
def test_a_bad_id_rejects_that_span_only(server, transport, caplog):
    bad = [span("secret", trace_id=0), span("secret", span_id="abcd"), span("secret", parent_id="ab")]
    answer = server.export(transport, request(span("good"), *bad))

    assert answer.reply.partial_success.rejected_spans == 3
    assert all(name in answer.reply.partial_success.error_message for name in ("trace id", "span id", "parent"))
    assert [row["name"] for row in server.spans()] == ["good"]
    assert server.inbox.counters() == {"spans_received": 1, "spans_rejected": 3}
    assert "trace id" in caplog.text
    assert "secret" not in caplog.text


@each_transport
def test_bad_bytes_are_refused_counted_and_logged_once(server, transport, caplog):
    answers = [server.send(transport, b"\xff\xff not OTLP") for _ in range(3)]
    server.export(transport, request(span()))

    assert {(answer.outcome, answer.retry_after_s) for answer in answers} == {("bad", None)}
    assert answers[0].reply.message.startswith("not ")
    assert server.inbox.counters() == {"requests_bad": 3, "spans_received": 1}
    assert caplog.text.count("refused") == 1


@each_transport
def test_logs_without_a_span_or_genai_content_are_accepted_and_ignored(server, transport):
    records = [
        log_record(body={"content": "Hi"}, trace_id=1, span_id=1),
        log_record(body={"content": "nobody's"}),
        log_record("", "cache warmed", trace_id=1, span_id=1),
    ]
    answer = server.export(transport, logs_request(*records), logs=True)

    assert not answer.reply.HasField("partial_success")
    assert [row["input"] for row in server.logs()] == ["Hi"]
    assert server.inbox.counters() == {"logs_received": 1, "logs_ignored": 2}


@each_transport
def test_a_full_batch_of_large_prompts_is_stored(server, transport):
    body = request(*(span(attributes={"prompt": "x" * 10_000}) for _ in range(512)))

    assert server.export(transport, body).outcome == "ok"
    assert len(server.spans()) == 512


@each_transport
def test_a_request_past_the_limit_is_refused_for_good(tmp_path, transport):
    with running(tmp_path, max_request_bytes=MIB) as server:
        answer = server.export(transport, request(span(input="x" * MIB)))

        assert (answer.outcome, answer.retry_after_s) == ("too large", None)
        assert "1 MiB" in answer.reply.message or str(MIB) in answer.reply.message
        assert server.export(transport, request(span())).outcome == "ok"
        assert len(server.spans()) == 1


@each_transport
def test_a_full_inbox_asks_for_a_retry_until_there_is_room(tmp_path, transport):
    with running(tmp_path, inbox_bytes=1) as server:
        server.export(transport, request(span("first")))
        answer = server.export(transport, request(span("second")))

        hint = error_details_pb2.RetryInfo()
        assert answer.reply.details[0].Unpack(hint)
        assert (answer.outcome, answer.retry_after_s, hint.retry_delay.seconds) == ("retry", 1, 1)
        assert [row["name"] for row in server.spans()] == ["first"]

        server.inbox.discard(through=server.inbox.progress().last_seq)
        assert server.export(transport, request(span("second"))).outcome == "ok"
        assert server.inbox.counters() == {"spans_received": 2, "requests_refused": 1}


@each_transport
def test_a_broken_inbox_asks_for_a_retry(server, transport):
    server.inbox.database.close()

    assert server.export(transport, request(span())).outcome == "retry"


def test_requests_from_many_connections_are_each_stored_once(server):
    def export(number):
        return server.export(TRANSPORTS[number % 3], request(span(str(number)))).outcome

    with ThreadPoolExecutor(24) as pool:
        assert set(pool.map(export, range(120))) == {"ok"}
    assert sorted(int(row["name"]) for row in server.spans()) == list(range(120))
    assert len({row["seq"] for row in server.spans()}) == 120


def test_memory_is_bounded_over_all_requests_and_given_back(tmp_path):
    async def hold_too_much():
        intake = Intake(Inbox(tmp_path / "inbox.db"), max_request_bytes=100)
        for _ in range(2):
            with intake.request() as first, intake.request() as second:
                first(100)
                second(99)
                with pytest.raises(StorageUnavailable, match="busy"), intake.request() as third:
                    third(2)
        await intake.close()

    asyncio.run(hold_too_much())
    assert Inbox(tmp_path / "inbox.db").counters() == {"requests_refused": 2}


def chunks(body):
    return (body[start : start + 7] for start in range(0, len(body), 7))


@pytest.mark.parametrize("encoding", CONTENT_TYPES)
def test_compressed_and_chunked_bodies_are_stored(server, encoding):
    body = request(span(attributes={"text": "a" * 3 * MIB}))
    body = as_json(body) if encoding == "json" else body
    forms = [
        (gzip.compress(body), "GZIP"),
        (gzip.compress(body[:50]) + gzip.compress(b"") + gzip.compress(body[50:]), "gzip"),
        (zlib.compress(body), "deflate"),
        (chunks(gzip.compress(body)), "gzip"),
        (iter([body[:50], body[50:]]), "identity"),
        (zstd.compress(body), "zstd"),
        (chunks(zstd.compress(body[:50]) + zstd.compress(b"") + zstd.compress(body[50:])), "zstd"),
    ]

    assert [server.send(encoding, sent, compression=compression).outcome for sent, compression in forms] == ["ok"] * 7
    assert [len(json.loads(row["attributes"])["text"]) for row in server.spans()] == [3 * MIB] * 7


@each_compression
def test_a_damaged_compressed_body_is_refused(server, compression, compress):
    packed = compress(body := request(span()))
    for damaged in (packed[:-4], packed + b"junk", body):
        assert server.send("protobuf", damaged, compression=compression).outcome == "bad"
    assert server.spans() == []


@each_compression
def test_a_body_that_inflates_past_the_limit_is_not_inflated_in_full(tmp_path, compression, compress):
    body = compress(bytes(20 * MIB)) * 50
    with running(tmp_path, max_request_bytes=MIB) as server:
        tracemalloc.start()
        answer = server.send("protobuf", body, compression=compression)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()

    assert answer.outcome == "too large"
    assert peak < 10 * MIB


def test_the_size_limit_holds_for_compressed_grpc(tmp_path):
    with running(tmp_path, max_request_bytes=MIB) as server:
        answer = server.send("grpc", request(span(input="x" * MIB)), compression=grpc.Compression.Gzip)

    assert (answer.outcome, answer.retry_after_s) == ("too large", None)


def test_a_content_type_may_have_parameters_and_capitals(server):
    response = server.post(as_json(request(span())), "Application/JSON; charset=utf-8")

    assert (response.status_code, response.headers["content-type"], response.json()) == (200, "application/json", {})


def test_the_langfuse_path_takes_traces(server):
    assert server.post(request(span()), path="/api/public/otel/v1/traces").ok
    assert len(server.spans()) == 1


def test_a_wrong_method_type_or_compression_is_named(server):
    method, compression = server.post(b"", method="GET"), server.post(b"", compression="br")
    content_type = server.post(b"", "text/plain")

    assert (method.status_code, method.headers["allow"]) == (405, "POST")
    assert (content_type.status_code, compression.status_code) == (415, 415)
    assert "application/x-protobuf" in content_type.json()["message"]
    assert "gzip" in status_pb2.Status.FromString(compression.content).message


def test_a_stalled_upload_is_cut_off(tmp_path):
    head = b"POST /v1/traces HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{}"
    with (
        running(tmp_path, upload_timeout_s=0.05) as server,
        socket.create_connection(("127.0.0.1", server.http_port)) as connection,
        connection.makefile("rb") as answer,
    ):
        connection.sendall(head)

        assert answer.read().startswith(b"HTTP/1.1 408")


def test_grpc_checks_the_token_before_it_takes_anything(tmp_path):
    async def rights(value, sender):
        return ["ingest"] if value == "Bearer right" else []

    with running(tmp_path, rights=rights) as server:
        tokens = [(), [("authorization", "Bearer wrong")], [("authorization", "Bearer right")]]
        outcomes = [server.send("grpc", request(span()), metadata=metadata).outcome for metadata in tokens]

        assert outcomes == ["unauthenticated", "unauthenticated", "ok"]
        assert len(server.spans()) == 1


def test_a_busy_grpc_port_is_an_error_that_names_it(server):
    address = f"127.0.0.1:{server.grpc_port}"

    with pytest.raises(SpanjudgeError, match=address):
        asyncio.run(start_grpc(Intake(server.inbox), address))
