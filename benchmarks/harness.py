"""What the benchmarks share: a server in a scratch folder, senders, and request bodies in any number."""

import http.client
import json
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.workload import Workload
from tests.project import Project
from tests.server import Server

Figures = dict[str, float]
Send = Callable[[bytes], bool]  # False if the server asked to try again

SPANS_PER_BODY = 500
DISTINCT_SPANS = 100_000  # more text than any compressor's window or cache holds
GIVE_UP_S = 1_800

KEYWORD = {"use": "contains_keyword", "keyword": "the"}


def bodies(spans: int, seed: int) -> Iterator[bytes]:
    """The workload. It is slow to make, so past `DISTINCT_SPANS` its text comes again under new ids and later times."""
    rounds, rng = -(-spans // DISTINCT_SPANS), random.Random(seed)
    seconds = 3_600 // rounds
    first = list(Workload(seed).requests(min(spans, DISTINCT_SPANS), seconds))
    for number in range(spans // SPANS_PER_BODY):
        lap, index = divmod(number, len(first))
        yield renewed(first[index], rng, (lap + 1 - rounds) * seconds * 10**9, lap) if rounds > 1 else first[index]


def renewed(body: bytes, rng: random.Random, shift_ns: int, lap: int) -> bytes:
    request, mask = ExportTraceServiceRequest.FromString(body), rng.getrandbits(64)

    def masked(id: bytes) -> bytes:
        return (int.from_bytes(id) ^ mask).to_bytes(len(id)) if id else id

    for span in request.resource_spans[0].scope_spans[0].spans:
        span.trace_id, span.span_id, span.parent_span_id = map(
            masked, (span.trace_id, span.span_id, span.parent_span_id)
        )
        span.start_time_unix_nano += shift_ns
        span.end_time_unix_nano += shift_ns
        span.attributes[1].value.string_value += f"-{lap}"  # the session
    return request.SerializeToString()


@contextmanager
def scratch(evaluator: dict[str, object] | None = None, **monitor: object) -> Iterator[Project]:
    """An empty project, with one monitor `m` if an evaluator is given."""
    with tempfile.TemporaryDirectory() as folder, closing(Project(Path(folder))) as project:
        if evaluator:
            watch(project, evaluator, **monitor)
        yield project


def watch(project: Project, evaluator: dict[str, object], **monitor: object) -> None:
    project.configure(json.dumps({"evaluators": {"e": evaluator}, "monitors": {"m": {"evaluators": ["e"], **monitor}}}))


def timed_command(project: Project, *arguments: str) -> float:
    """Seconds for a command as a user runs it, with its start."""
    began = time.perf_counter()
    with project.spawn(*arguments) as process:
        _, errors = process.communicate()
    assert process.returncode == 0, errors
    return time.perf_counter() - began


def stored(project: Project, table: str) -> int:
    """Rows that a query would see now."""
    return sum(file.rows for file in project.store.folder.tables[table].files())  # type: ignore[index]


def wait_for(condition: Callable[[], object], every_s: float = 0.02) -> None:
    deadline = time.monotonic() + GIVE_UP_S
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(every_s)


def over_http(port: int, content_type: str = "application/x-protobuf", **headers: str) -> Send:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def send(body: bytes) -> bool:
        connection.request("POST", "/v1/traces", body, {"Content-Type": content_type, **headers})
        response = connection.getresponse()
        reply = response.read()
        assert response.status in (200, 503), reply
        return response.status == 200

    return send


def over_grpc(port: int) -> Send:
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)])
    export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")

    def send(body: bytes) -> bool:
        try:
            export(body, timeout=120)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE, (error, channel)
            return False
        return True

    return send


def send_all(requests: Iterable[bytes], connect: Callable[[], Send], connections: int = 4) -> list[float]:
    """Send each until it is acknowledged, waiting a second when told to. Returns the seconds that each took."""
    left, turn, deadline = iter(requests), threading.Lock(), time.monotonic() + GIVE_UP_S

    def sender(_: int) -> list[float]:
        send, seconds = connect(), []
        while True:
            with turn:
                body = next(left, None)
            if body is None:
                return seconds
            began = time.perf_counter()
            while not send(body):
                assert time.monotonic() < deadline, "gave up sending"
                time.sleep(1)
            seconds.append(time.perf_counter() - began)

    with ThreadPoolExecutor(connections) as pool:
        return [each for seconds in pool.map(sender, range(connections)) for each in seconds]


def paced(requests: Iterable[bytes], per_s: float) -> Iterator[bytes]:
    began = time.monotonic()
    for number, body in enumerate(requests):
        time.sleep(max(began + number / per_s - time.monotonic(), 0))
        yield body


def processes(server: Server) -> list[psutil.Process]:
    return [psutil.Process(server.process.pid), *server.children()]


def memory_mb(server: Server) -> float:
    return sum(process.memory_full_info().pss for process in processes(server)) / 1e6


def cpu_s(server: Server) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes(server))


@contextmanager
def sampled(measure: Callable[[], float], every_s: float = 1) -> Iterator[list[float]]:
    """Measure in the background while the block runs, and once more at its end."""
    values, stop = [], threading.Event()

    def sample() -> None:
        while not stop.wait(every_s):
            values.append(measure())

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield values
        finally:
            stop.set()
        sampling.result()
    values.append(measure())


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]
