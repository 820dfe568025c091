"""Ingest through each interface, from the first byte sent until the last span can be queried."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import harness
from benchmarks.harness import Figures, Send, over_grpc, over_http, scratch, send_all, stored, wait_for
from spanjudge.collector.checking import check
from spanjudge.collector.decode_pool import HELPED_UP_TO
from spanjudge.collector.limits import DECODERS_VARIABLE
from tests.otlp import as_json
from tests.project import Project
from tests.server import Server


def until_stored(project: Project, requests: Iterable[bytes], spans: int, connect: Callable[[], Send]) -> float:
    """Spans a second."""
    wanted, began = stored(project, "spans") + spans, time.perf_counter()
    send_all(requests, connect)
    wait_for(lambda: stored(project, "spans") == wanted)
    return spans / (time.perf_counter() - began)


def batches(spans: int, seed: int) -> Figures:
    """Requests of 500 spans over four connections, and the same as files."""
    bodies, figures = list(harness.bodies(spans, seed)), {}
    as_text = [as_json(body) for body in bodies[: len(bodies) // 2]]
    ways: dict[str, tuple[list[bytes], Callable[[Server], Send]]] = {
        "http": (bodies, lambda server: over_http(server.http_port)),
        "grpc": (bodies, lambda server: over_grpc(server.grpc_port)),
        "json": (as_text, lambda server: over_http(server.http_port, "application/json")),
    }
    for name, (requests, connect) in ways.items():
        with scratch() as project:
            server, count = project.serve(), len(requests) * harness.SPANS_PER_BODY
            with harness.sampled(lambda: harness.memory_mb(server)) as memory:  # noqa: B023
                figures[f"{name}_spans_per_s"] = until_stored(project, requests, count, lambda: connect(server))  # noqa: B023
            figures[f"{name}_peak_mb"] = max(memory)
    with scratch() as project:
        for number, body in enumerate(bodies):
            (project.path / f"{number}.pb").write_bytes(body)
        files = [f"{number}.pb" for number in range(len(bodies))]
        figures["import_spans_per_s"] = spans / harness.timed_command(project, "import", *files)
        on_disk = sum(file.stat().st_size for file in project.store.folder.path.rglob("*") if file.is_file())
        figures["disk_bytes_per_span"] = on_disk / spans
    return figures


def stages(bodies: list[bytes]) -> Figures:
    """CPU microseconds a span in each kind of process, with a pool large enough to take all the decoding."""
    spans = sum(check(body, "spans", "protobuf").received for body in bodies)
    with scratch() as project:
        server = project.serve(env={DECODERS_VARIABLE: str(HELPED_UP_TO + 1)})
        connect = partial(over_http, server.http_port)
        server.request("GET", "/")  # the UI loads after the start
        until_stored(project, harness.bodies(harness.SPANS_PER_BODY, 0), harness.SPANS_PER_BODY, connect)
        time.sleep(3)  # while the pool starts
        kinds = {"front": harness.processes(server)[:1], "writer": [server.writer()]}
        kinds["decoders"] = server.writer().children()

        def cpu_us() -> Figures:
            return {kind: sum(sum(each.cpu_times()[:2]) for each in own) / spans * 1e6 for kind, own in kinds.items()}

        before = cpu_us()
        until_stored(project, bodies, spans, connect)
        used = {kind: after - before[kind] for kind, after in cpu_us().items()}
    return {f"{kind}_us": us for kind, us in used.items()} | {"serial_us": used["front"] + used["writer"]}


def redacted(spans: int, seed: int) -> Figures:
    """The same requests with no rules and with all five, twice each in turn. The better run of each counts."""
    bodies = list(harness.bodies(spans, seed))
    configs = {"off": "redact: {rules: []}", "on": "redact: {rules: [email, card, api_key, phone, iban]}"}
    rates = dict.fromkeys(configs, 0.0)
    for name in [*configs] * 2:
        with scratch() as project:
            project.configure(configs[name])
            connect = partial(over_http, project.serve().http_port)
            rates[name] = max(rates[name], until_stored(project, bodies, len(bodies) * harness.SPANS_PER_BODY, connect))
    return {f"{name}_spans_per_s": rate for name, rate in rates.items()} | {"times_slower": rates["off"] / rates["on"]}


def one_span_each(spans: int, seed: int) -> Figures:
    """32 connections, each sending as fast as it is acknowledged."""
    requests, figures = split(harness.bodies(spans, seed), 1), {}
    for name in ("http", "grpc"):
        with scratch() as project:
            server, began = project.serve(), time.perf_counter()
            connect = {"http": lambda: over_http(server.http_port), "grpc": lambda: over_grpc(server.grpc_port)}[name]  # noqa: B023
            seconds = send_all(requests, connect, 32)
            wait_for(lambda: stored(project, "spans") == spans)
            figures[f"{name}_spans_per_s"] = spans / (time.perf_counter() - began)
            figures[f"{name}_p99_ack_ms"] = harness.percentile(seconds, 0.99) * 1_000
    return figures


def split(bodies: Iterable[bytes], spans_each: int) -> list[bytes]:
    parts = []
    for body in bodies:
        request = ExportTraceServiceRequest.FromString(body)
        spans = request.resource_spans[0].scope_spans[0].spans
        sent = list(ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans)
        for start in range(0, len(sent), spans_each):
            del spans[:]
            spans.extend(sent[start : start + spans_each])
            parts.append(request.SerializeToString())
    return parts
