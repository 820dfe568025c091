"""Both receivers on loopback over a real inbox, and a client for each of the three ways to reach them."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import requests
import uvicorn
import uvloop
from google.protobuf import json_format
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanjudge.collector.grpc_receiver import SERVICES, start_grpc
from spanjudge.collector.http_receiver import HttpReceiver
from spanjudge.collector.intake import Intake
from spanjudge.collector.rows import log_rows, span_rows
from spanjudge.storage.inbox import Inbox
from tests.otlp import as_json

TRANSPORTS = ["grpc", "protobuf", "json"]
CONTENT_TYPES = {"protobuf": "application/x-protobuf", "json": "application/json"}
OUTCOMES = {
    200: "ok",
    400: "bad",
    413: "too large",
    503: "retry",
    grpc.StatusCode.INVALID_ARGUMENT: "bad",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "too large",
    grpc.StatusCode.UNAVAILABLE: "retry",
    grpc.StatusCode.UNAUTHENTICATED: "unauthenticated",
}


@dataclass
class Answer:
    outcome: str
    reply: object  # the export response, or a Status
    retry_after_s: int | None = None


@dataclass
class Receivers:
    inbox: Inbox
    http_port: int
    grpc_port: int

    def export(self, transport, body, *, logs=False):
        """Send a protobuf body, as JSON if that is the transport."""
        return self.send(transport, as_json(body, logs=logs) if transport == "json" else body, logs=logs)

    def send(self, transport, body, *, logs=False, **options):
        response_type = ExportLogsServiceResponse if logs else ExportTraceServiceResponse
        if transport == "grpc":
            return self._call(body, SERVICES["logs" if logs else "spans"], response_type, **options)
        response = self.post(body, CONTENT_TYPES[transport], path="/v1/logs" if logs else "/v1/traces", **options)
        assert response.headers["content-type"] == CONTENT_TYPES[transport]
        reply = response_type() if response.ok else status_pb2.Status()
        if transport == "json":
            json_format.Parse(response.content, reply)
        else:
            reply.ParseFromString(response.content)
        hint = response.headers.get("retry-after")
        return Answer(OUTCOMES[response.status_code], reply, hint and int(hint))

    def post(self, body, content_type="application/x-protobuf", *, path="/v1/traces", compression=None, method="POST"):
        headers = {"content-type": content_type, "content-encoding": compression}
        return requests.request(method, f"http://127.0.0.1:{self.http_port}{path}", data=body, headers=headers)

    def _call(self, body, service, response_type, **options):
        with grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}") as channel:
            try:
                return Answer(
                    "ok", response_type.FromString(channel.unary_unary(f"/{service}/Export")(body, **options))
                )
            except grpc.RpcError as error:
                trailers = dict(error.trailing_metadata())
                status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
                status.message = error.details()
                hint = trailers.get("google.rpc.retryinfo-bin")
                delay = hint and error_details_pb2.RetryInfo.FromString(hint).retry_delay.seconds
                return Answer(OUTCOMES[error.code()], status, delay)

    def spans(self):
        return span_rows(self._queued("spans")).to_pylist()

    def logs(self):
        return log_rows(self._queued("logs")).to_pylist()

    def _queued(self, table):
        return [item for item in self.inbox.read(after=0, max_bytes=1 << 30) if item.entry.table == table]


@contextmanager
def running(folder, *, inbox_bytes=1 << 30, rights=None, **limits):
    inbox = Inbox(folder / "inbox.db", max_bytes=inbox_bytes)
    intake = Intake(inbox, **limits)
    listener = socket.create_server(("127.0.0.1", 0))
    config = uvicorn.Config(HttpReceiver(intake), http="httptools", ws="none", lifespan="off", log_config=None)
    config.load()
    http = uvicorn.Server(config)
    http.lifespan = config.lifespan_class(config)
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    try:
        run(http.startup([listener]))
        server, grpc_port = run(start_grpc(intake, "127.0.0.1:0", rights=rights))
        try:
            yield Receivers(inbox, listener.getsockname()[1], grpc_port)
        finally:
            run(server.stop(None))
            run(http.shutdown([listener]))
            run(intake.close())
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
