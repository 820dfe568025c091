"""Ingest for each instrumentation library: its captured requests, repeated under new ids, through the real writer."""

import json
import random
import time
from collections import defaultdict
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.harness import Figures, scratch
from spanjudge.collector.checking import check

CAPTURES = Path(__file__).parents[1] / "tests" / "fixtures" / "captures"
REQUEST_BYTES = 1 << 20


def rates(megabytes: int, seed: int) -> Figures:
    """Megabytes of requests a second, and their share of OpenInference's rate. Vercel's are JSON, as it sends them."""
    libraries = defaultdict(list)
    for file in sorted(CAPTURES.glob("*/traces-*")):
        libraries[file.parent.name.split("-")[0]].append(file)
    measured = {name: _rate(files, megabytes, random.Random(seed)) for name, files in libraries.items()}
    shares = {f"{name}_share": rate / measured["openinference"] for name, rate in measured.items()}
    return {"openinference_mb_per_s": measured["openinference"]} | shares


def _rate(files: list[Path], megabytes: int, rng: random.Random) -> float:
    encoding = "json" if files[0].suffix == ".json" else "protobuf"
    bodies = [(_json if encoding == "json" else _protobuf)(files, rng) for _ in range(megabytes + 1)]
    with scratch() as project:
        project.store.write([check(bodies.pop(), "spans", encoding).entry])  # loads the prices
        began = time.perf_counter()
        project.store.write([check(body, "spans", encoding).entry for body in bodies])
        return sum(map(len, bodies)) / 1e6 / (time.perf_counter() - began)


def _protobuf(files: list[Path], rng: random.Random) -> bytes:
    captured = b"".join(file.read_bytes() for file in files)
    request = ExportTraceServiceRequest.FromString(captured * (REQUEST_BYTES // len(captured)))
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                span.span_id = rng.randbytes(8)
    return request.SerializeToString()


def _json(files: list[Path], rng: random.Random) -> bytes:
    def renewed(fields: dict[str, object]) -> dict[str, object]:
        return fields | {"spanId": rng.randbytes(8).hex()} if "spanId" in fields else fields

    texts = [file.read_text() for file in files]
    texts *= REQUEST_BYTES // sum(map(len, texts))
    resources = [each for text in texts for each in json.loads(text, object_hook=renewed)["resourceSpans"]]
    return json.dumps({"resourceSpans": resources}, separators=(",", ":")).encode()
