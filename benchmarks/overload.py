"""Sends as fast as 50 connections can, which is several times what the writer stores, and then audits.

    python -m benchmarks.overload --seconds 20

Senders ignore the hint to wait a second, and give up on a refused request, so that the audit can tell a refused span
that was stored from an acknowledged one that was not. Memory is that of all the server's processes, once a second.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.harness import KEYWORD, memory_mb, sampled, scratch, wait_for
from benchmarks.workload import Workload
from spanjudge.collector.grpc_receiver import SERVICES
from tests.server import Server

SPANS_PER_BODY = 500
PAUSE_AFTER_REFUSAL_S = 0.2
MARK = b"<number>"  # the first half of every trace id, which each request replaces with its own number

Send = Callable[[bytes], float | None]  # the seconds to wait, if the request was refused


def template() -> bytes:
    request = ExportTraceServiceRequest.FromString(next(Workload().requests(SPANS_PER_BODY)))
    for span in request.resource_spans[0].scope_spans[0].spans:
        span.trace_id = MARK + span.trace_id[len(MARK) :]
    return request.SerializeToString()


@contextmanager
def over_http(server: Server) -> Iterator[Send]:
    def send(body: bytes) -> float | None:
        connection.request("POST", "/v1/traces", body, {"Content-Type": "application/x-protobuf"})
        response = connection.getresponse()
        reply = response.read()
        assert response.status in (200, 503), reply
        return None if response.status == 200 else float(response.headers["Retry-After"])

    with closing(server.connect()) as connection:
        yield send


@contextmanager
def over_grpc(server: Server) -> Iterator[Send]:
    def send(body: bytes) -> float | None:
        try:
            channel.unary_unary(f"/{SERVICES['spans']}/Export")(body, timeout=60)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            return RetryInfo.FromString(dict(error.trailing_metadata())["google.rpc.retryinfo-bin"]).retry_delay.seconds
        return None

    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
        yield send


def run(seconds: float, connections: int) -> dict[str, object]:
    """Raises `AssertionError` unless exactly the acknowledged spans are stored."""
    with scratch(KEYWORD, where="kind = 'LLM'") as project:
        server, body = project.serve(), template()
        acknowledged, hints_s, answers_s, deadline = [], [], [], time.monotonic() + seconds

        def sender(index: int) -> None:
            with (over_grpc if index % 2 else over_http)(server) as send:
                number = index + 1
                while (began := time.monotonic()) < deadline:
                    hint_s = send(body.replace(MARK, number.to_bytes(len(MARK))))
                    answers_s.append(time.monotonic() - began)
                    if hint_s is None:
                        acknowledged.append(number)
                    else:
                        hints_s.append(hint_s)
                        time.sleep(PAUSE_AFTER_REFUSAL_S)
                    number += connections

        with sampled(lambda: round(memory_mb(server))) as memory, ThreadPoolExecutor(connections) as pool:
            list(pool.map(sender, range(connections)))
        written = sum(file.rows for file in project.store.folder.tables["spans"].files())
        health = server.request("GET", "/healthz")[0]
        wait_for(lambda: not project.store.folder.inbox.progress().waiting_bytes, every_s=0.2)
        stored = project.sql("SELECT left(trace_id, 16), count(*) FROM spans GROUP BY ALL")

    assert {int(mark, 16): count for mark, count in stored} == dict.fromkeys(acknowledged, SPANS_PER_BODY)
    return {
        "spans offered": len(answers_s) * SPANS_PER_BODY,
        "spans written meanwhile": written,
        "spans acknowledged, and all stored": len(acknowledged) * SPANS_PER_BODY,
        "requests refused": len(hints_s),
        "retry hints, s": sorted(set(hints_s)),
        "slowest answer, s": round(max(answers_s), 2),
        "/healthz at the end": health,
        "memory, MB": memory,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--connections", type=int, default=50)
    for name, value in run(**vars(parser.parse_args())).items():
        print(f"{name}: {json.dumps(value)}")
