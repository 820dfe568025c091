"""The front process's peak memory while every page and API call is asked for spans that hold large images."""

import base64
import json
import random
import re
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import KEYWORD, Figures, scratch
from benchmarks.pages import fetch
from tests.otlp import request, span

SPAN_BYTES = 3_000_000
SPANS_PER_REQUEST = 5
LIMIT_MB = 500
PNG = b"\x89PNG\r\n\x1a\n\0"


def peaks(spans: int, seed: int) -> Figures:
    """Half of the spans are traces of their own, in one session, and half make up one trace. Linux only."""
    rng = random.Random(seed)

    def large(number: int):
        image = "data:image/png;base64," + base64.b64encode(PNG + rng.randbytes(SPAN_BYTES * 3 // 4)).decode()
        ids = {"trace_id": min(number, spans // 2), "span_id": number, "parent_id": spans // 2 * (number > spans // 2)}
        return span(**ids, output="It is the cat.", session_id="s", attributes={"input.value": image})

    with scratch(KEYWORD) as project:
        server = project.serve()
        process = Path(f"/proc/{server.process.pid}")

        def peak_mb() -> float:
            """Since the last time that this was asked."""
            peak = int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) * 1_024 / 1e6
            (process / "clear_refs").write_text("5")
            return peak

        for first in range(1, spans + 1, SPANS_PER_REQUEST):
            body = request(*map(large, range(first, min(first + SPANS_PER_REQUEST, spans + 1))))
            harness.send_all([body], lambda: harness.over_http(server.http_port), connections=1)
        harness.wait_for(lambda: harness.stored(project, "annotations") == spans)
        figures = {"receiving_mb": peak_mb()}
        for name, call in _calls(f"{spans // 2:032x}", f"{spans // 2:016x}", spans).items():
            fetch(server.url, *call)
            figures[f"{name}_mb"] = peak_mb()
    assert max(figures.values()) <= LIMIT_MB, json.dumps(figures, indent=1)
    return figures | {"peak_mb": max(figures.values())}


def _calls(trace_id: str, span_id: str, spans: int) -> dict[str, tuple[str] | tuple[str, object]]:
    trial = {"name": "trial", "evaluator": {"use": "word_overlap", "input_mapping": {"reference": "$.input"}}}
    gets = {
        "api_spans": "/v1/spans?limit=100",
        "api_traces": "/v1/traces?limit=100",
        "api_search": "/v1/spans?limit=100&search=nothing+has+this",
        "api_filter": "/v1/spans?limit=100&where=attributes['session.id']='s'",
        "api_trace": f"/v1/traces/{trace_id}",
        "api_span": f"/v1/traces/{trace_id}/spans/{span_id}",
        "api_session": "/v1/sessions/s",
        "api_why": f"/v1/why/{trace_id}",
        **{f"api_export_{kind}": f"/v1/export?format={kind}" for kind in ("jsonl", "csv", "parquet")},
        "overview": "/parts/traffic?project=tests",
        "traces": "/traces?limit=100",
        "spans": "/spans?limit=100",
        "sessions": "/sessions",
        "trace": f"/traces/{trace_id}",
        "trace_search": f"/traces/{trace_id}?q=cat",
        "text": f"/parts/text?trace_id={trace_id}&span_id={span_id}&path=input",
        "image": f"/parts/image?trace_id={trace_id}&span_id={span_id}&number=0",
        "session": "/sessions/s",
        "review": "/review/label?monitor=m&evaluator=e&reviewer=benchmark",
    }
    return {name: (path,) for name, path in gets.items()} | {
        "api_preview": ("/v1/previews", {"monitor": trial}),
        "api_preview_of_traces": ("/v1/previews", {"monitor": trial | {"scope": "trace"}}),
        "api_add_to_dataset": (
            "/v1/datasets/images/traces",
            {"trace_ids": [f"{number + 1:032x}" for number in range(spans // 2)]},
        ),
    }
