"""Times each page, each part that a page loads later, and each API call of a running server.

    python benchmarks/pages.py http://127.0.0.1:4318 [REPEATS]

The server should have a project and a monitor with results. A write between repeats empties its short memory of
slow totals, so every figure is of work done anew. That write is an empty list of annotations, which stores nothing.
What the server has learned of each file stays: its ids, and which spans repeat usage. The first time includes that.
"""

import json
import re
import secrets
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import quote, urlencode

PAGE_LIMIT_MS = 300
SEARCH_LIMIT_MS = 1_000
SEARCHERS = 4


@dataclass(frozen=True)
class Timing:
    name: str
    first_ms: float
    median_ms: float  # of the repeats after the first
    limit_ms: int
    bytes: int


def fetch(url: str, path: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
    ) as reply:
        return reply.read()


def requests(url: str) -> dict[str, str]:
    """What to ask for, by name, filled in from what the server holds."""

    def first(path: str) -> dict:
        return json.loads(fetch(url, path))["data"][0]

    span, monitor = (
        first("/v1/spans?limit=1&offset=1000&order=asc&where=" + quote("kind = 'LLM'")),
        first("/v1/monitors"),
    )
    trace, word = span["trace_id"], max(span["input"].split()[:5], key=len)
    project, name, evaluator = urlencode({"project": span["project"]}), monitor["name"], monitor["evaluators"][0]
    topics = json.loads(fetch(url, "/v1/workspace/topics/names", {}))["data"]
    runs = json.loads(fetch(url, "/v1/experiments?limit=2"))["data"]
    slow, low = quote("kind = 'LLM' AND duration_ms > 2000"), quote(f"annotations['{evaluator}'].score < 0.5")
    latest = re.search(rf"/monitors/{name}/history/\d+", fetch(url, f"/monitors/{name}").decode())[0]
    flips = re.search(r'/parts/flips[^"]+', fetch(url, latest).decode())  # none unless it has had another version
    deep = json.loads(fetch(url, f"/v1/traces?{project}&offset=9999&limit=1"))["next_cursor"] or ""
    return {
        "projects": "/",
        "overview": f"/overview?{project}",
        "overview: traffic": f"/parts/traffic?{project}",
        "overview: usage": f"/parts/usage?{project}",
        "overview: scores": f"/parts/scores?{project}&monitor={name}",
        "overview: mean": f"/parts/mean?{project}&monitor={name}&evaluator={evaluator}",
        "overview: feedback": f"/parts/feedback?{project}",
        "overview: by release": f"/parts/split?{project}&by=release",
        "overview: by model": f"/parts/split?{project}&by=model",
        "overview: scores by release": f"/parts/scores?{project}&monitor={name}&by=release",
        "explain, before its search": f"/explain?{project}&monitor={name}&evaluator={evaluator}",
        "topics": f"/topics?{project}",
        **{f"topics: {each:.20}": f"/parts/topics?{project}&name={quote(each)}" for each in topics[:1]},
        "traces": f"/traces?{project}",
        "traces, filtered": f"/traces?{project}&q={slow}",
        "traces, by score": f"/traces?{project}&q={low}",
        "traces, slowest first": f"/traces?{project}&sort=duration",
        "traces, dearest first": f"/traces?{project}&sort=cost",
        "traces, lowest score first": f"/traces?{project}&sort=score&score={evaluator}&order=asc",
        "traces, page 200": f"/traces?{project}&cursor={deep}",
        "traces, page 200 by offset": f"/traces?{project}&offset=10000",
        "search, a stored word": f"/traces?{project}&q={quote(word)}",
        "search, no match": f"/traces?{project}&q=nothing+has+these+words",
        "spans": f"/spans?{project}",
        "spans, slowest first": f"/spans?{project}&sort=duration",
        "spans, lowest score first": f"/spans?{project}&sort=score&score={evaluator}&order=asc",
        "sessions": f"/sessions?{project}",
        "sessions, dearest first": f"/sessions?{project}&sort=cost",
        "sessions, lowest score first": f"/sessions?{project}&sort=score&score={evaluator}&order=asc",
        "trace": f"/traces/{trace}",
        "trace, searched": f"/traces/{trace}?q={quote(word)}",
        "trace: a span": f"/parts/span?trace_id={trace}&span_id={span['span_id']}",
        "trace: why": f"/parts/why?id={span['span_id']}",
        **({"session": f"/sessions/{quote(span['session_id'], safe='')}"} if span["session_id"] else {}),
        "add evaluator": f"/evaluators/new?{project}",
        "monitors": "/monitors",
        "monitor": f"/monitors/{name}",
        "monitor: a version": f"/monitors/{name}/history/1",
        **({"monitor: flips": flips[0].replace("&amp;", "&")} if flips else {}),
        "monitor: ledger": f"/parts/ledger?monitor={name}",
        "monitor: versions": f"/parts/versions?monitor={name}",
        "review": f"/review/label?monitor={name}&evaluator={evaluator}&reviewer=benchmark",
        "review: agreement": f"/parts/agreement?monitor={name}&evaluator={evaluator}",
        "review: reviewers": f"/parts/reviewers?monitor={name}&evaluator={evaluator}",
        "review: labels": f"/review/labels?monitor={name}&evaluator={evaluator}",
        "datasets": "/datasets",
        **(_experiment_pages(runs[-1], runs[0]) if runs else {}),
        "API projects": "/v1/projects",
        "API spans": "/v1/spans",
        "API traces": "/v1/traces",
        "API trace": f"/v1/traces/{trace}",
        "API annotations": "/v1/annotations",
        "API annotations of a trace": f"/v1/annotations?trace_id={trace}",
        "API report": f"/v1/monitors/{name}/report",
    }


def _experiment_pages(before: dict, after: dict) -> dict[str, str]:
    return {
        "dataset": f"/datasets/{quote(after['dataset'], safe='')}",
        "experiment": f"/experiments/{after['id']}",
        "compare": f"/compare?before={before['id']}&after={after['id']}",
    }


def time_pages(url: str, repeats: int = 5, *, skip: Container[str] = ()) -> list[Timing]:
    timings = []
    for name, path in requests(url).items():
        if name in skip:
            continue
        times_ms = []
        for _ in range(repeats + 1):
            fetch(url, "/v1/annotations", {"data": []})
            started = time.perf_counter()
            size = len(fetch(url, path))
            times_ms.append((time.perf_counter() - started) * 1_000)
        limit_ms = SEARCH_LIMIT_MS if name.startswith("search") else PAGE_LIMIT_MS
        timings.append(Timing(name, times_ms[0], statistics.median(times_ms[1:]), limit_ms, size))
    return timings


def time_acks(url: str, seconds: float = 5) -> dict[str, tuple[float, float]]:
    """The median and the worst time in ms to acknowledge a span, when idle and while searches run without a pause.

    The spans are stored, in the project `benchmark-acks`.
    """

    def acks() -> tuple[float, float]:
        times_ms, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            span = {"traceId": secrets.token_hex(16), "spanId": secrets.token_hex(8), "name": "ack"}
            span |= dict.fromkeys(("startTimeUnixNano", "endTimeUnixNano"), str(time.time_ns()))
            resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "benchmark-acks"}}]}
            started = time.perf_counter()
            fetch(url, "/v1/traces", {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]})
            times_ms.append((time.perf_counter() - started) * 1_000)
            time.sleep(0.05)
        return statistics.median(times_ms), max(times_ms)

    def search() -> None:
        while not stop.is_set():
            fetch(url, "/v1/spans?where=" + quote("attributes::TEXT ILIKE '%nothing has these words%'"))

    idle, stop = acks(), threading.Event()
    with ThreadPoolExecutor() as pool:
        for _ in range(SEARCHERS):
            pool.submit(search)
        try:
            return {"idle": idle, "under slow queries": acks()}
        finally:
            stop.set()


if __name__ == "__main__":
    print(f"{'':30}{'first ms':>10}{'median ms':>11}{'KB':>7}")
    for each in time_pages(sys.argv[1].rstrip("/"), *map(int, sys.argv[2:])):
        over = f"  over {each.limit_ms}" if each.median_ms > each.limit_ms else ""
        print(f"{each.name:30}{each.first_ms:10.0f}{each.median_ms:11.0f}{each.bytes / 1_000:7.0f}{over}")
    for name, (median_ms, worst_ms) in time_acks(sys.argv[1].rstrip("/")).items():
        print(f"an OTLP acknowledgement, {name}: median {median_ms:.0f} ms, worst {worst_ms:.0f} ms")
