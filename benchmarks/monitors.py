"""Monitors and backfills with a code evaluator, and with a mock judge."""

import json
import time

from benchmarks import harness
from benchmarks.evaluators import mock_judge
from benchmarks.harness import KEYWORD, Figures, over_http, scratch, send_all, stored, timed_command, wait_for
from benchmarks.ingest import split
from spanjudge.collector.attribute_index import with_index
from spanjudge.collector.checking import check
from spanjudge.storage import compaction
from tests.otlp import request, span
from tests.project import Project

OWN_CODE = "def check(output):\n    return 'the' in output\n"


def fill(project: Project, bodies: list[bytes]) -> None:
    for start in range(0, len(bodies), 50):
        project.store.write([check(body, "spans", "protobuf").entry for body in bodies[start : start + 50]])


def tighten(project: Project) -> None:
    """As a quiet server does."""
    for table in project.store.folder.tables.values():
        while compaction.tighten(table, with_index) or compaction.compact(table):
            pass


def until_annotated(project: Project, bodies: list[bytes], spans_per_target: int = 1) -> Figures:
    """Ingest at full speed with the project's monitor on."""
    server, spans = project.serve(), len(bodies) * harness.SPANS_PER_BODY
    wanted, began = stored(project, "annotations") + spans // spans_per_target, time.perf_counter()
    with harness.sampled(lambda: harness.memory_mb(server)) as memory:
        send_all(bodies, lambda: over_http(server.http_port))
        wait_for(lambda: stored(project, "annotations") >= wanted)
    rate = spans / (time.perf_counter() - began)
    server.stop()
    return {"spans_per_s": rate, "peak_mb": max(memory)}


def live(spans: int, seed: int) -> Figures:
    """From the first byte sent until every span, or every trace, has its annotation."""
    bodies, figures = list(harness.bodies(spans, seed)), {}
    for scope, spans_per_target in (("span", 1), ("trace", 5)):
        with scratch(KEYWORD, scope=scope, quiet="1s") as project:
            measured = until_annotated(project, bodies, spans_per_target)
            figures |= {f"{scope}_scope_{name}": value for name, value in measured.items()}
    return figures


def latency(seconds: int, seed: int) -> Figures:
    """From a request's acknowledgement until the annotations of its spans can be queried."""
    figures = {}
    for name, per_s, spans_each in (("quiet", 1, 1), ("1000_per_s", 20, 50), ("8000_per_s", 16, 500)):
        count = per_s * seconds
        requests = split(harness.bodies(max(count * spans_each // 500 + 1, 1) * 500, seed), spans_each)[:count]
        with scratch(KEYWORD) as project:
            send, acknowledged = over_http(project.serve().http_port), []
            with harness.sampled(lambda: (time.perf_counter(), stored(project, "annotations")), 0.02) as seen:
                for body in harness.paced(requests, per_s):
                    assert send(body)
                    acknowledged.append(time.perf_counter())
                wait_for(lambda: stored(project, "annotations") == count * spans_each)  # noqa: B023
        waits = [
            next(at for at, rows in seen if rows >= n * spans_each) - sent for n, sent in enumerate(acknowledged, 1)
        ]
        figures[f"{name}_p95_s"] = harness.percentile(waits, 0.95)
    return figures


def backfill(spans: int, seed: int) -> Figures:
    """`spanjudge backfill` as a command, so with its start."""
    figures = {}
    with scratch() as project:
        fill(project, list(harness.bodies(spans, seed)))
        project.write("checks.py", OWN_CODE)
        runs = {
            "built_in": (KEYWORD, "span"),
            "built_in_again": (KEYWORD, "span"),
            "own_python": ({"python": "checks:check"}, "span"),
            "trace_scope_word_overlap": ({"use": "word_overlap"}, "trace"),
        }
        for name, (evaluator, scope) in runs.items():
            harness.watch(project, evaluator, scope=scope)
            figures[f"{name}_spans_per_s"] = spans / timed_command(project, "backfill", "m")
        figures["export_spans_per_s"] = spans / timed_command(project, "export", "all.parquet")
    return figures


def judged_backfill(targets: int, seed: int) -> Figures:
    """The same with the hallucination judge, so with the budget, the cache and storage."""
    figures = {}
    for name, count, limits in (("limited", targets, (0.5, 50)), ("unlimited", 6 * targets, (0, 0))):
        with scratch() as project, mock_judge(latency_s=limits[0], rps=limits[1]) as url:
            fill(project, list(harness.bodies(-(-count // 100) * 500, seed)))
            config = {
                "judges": {"default": {"model": "mock", "base_url": url}},
                "evaluators": {"e": {"use": "hallucination"}},
                "monitors": {"m": {"scope": "trace", "evaluators": ["e"]}},
            }
            project.configure(json.dumps(config))
            seconds = timed_command(project, "backfill", "m")
            figures[f"{name}_results_per_s"] = project.sql("SELECT count(score) FROM annotations")[0][0] / seconds
    return figures


def sampled_backfill(spans: int, seed: int) -> Figures:
    """A judge on a tenth of the traces, and the same again, once the files are compressed tightly."""
    with scratch() as project, mock_judge(latency_s=0, rps=0) as url:
        fill(project, list(harness.bodies(spans, seed)))
        tighten(project)
        config = {
            "judges": {"default": {"model": "mock", "base_url": url}},
            "evaluators": {"e": {"use": "hallucination"}},
            "monitors": {"m": {"scope": "trace", "sample": 0.1, "evaluators": ["e"]}},
            "budget": {"calls_per_day": spans},
        }
        project.configure(json.dumps(config))
        return {name: timed_command(project, "backfill", "m") for name in ("first_s", "again_s")}


def large_targets(spans: int) -> Figures:
    """Seconds to backfill one trace of so many spans, and one session of a tenth as many traces; then at ten times."""
    figures = {}
    for size in (spans, 10 * spans):
        steps = (span(kind="TOOL", trace_id=1, span_id=n + 1, parent_id=n, output=f"step {n}") for n in range(size))
        turns = (span(trace_id=n + 2, input="Why?", output=f"turn {n}", session_id="s") for n in range(size // 10))
        with scratch() as project:
            fill(project, [request(*steps), request(*turns)])
            for scope, count in (("trace", size), ("session", size // 10)):
                every_span = KEYWORD | {"input_mapping": {"output": "spans"}}
                harness.watch(project, every_span, scope=scope, where="kind = 'TOOL'" if scope == "trace" else None)
                figures[f"{scope}_of_{count}_s"] = timed_command(project, "backfill", "m")
    return figures
