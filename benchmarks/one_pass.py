"""What further evaluators and monitors add to the cost of one."""

import json
import resource
import time
from functools import partial

from benchmarks import harness
from benchmarks.evaluators import mock_judge
from benchmarks.harness import Figures, over_http, scratch, stored, timed_command, wait_for
from benchmarks.ingest import split, until_stored
from benchmarks.monitors import fill

SPANS_PER_S, SPANS_PER_TRACE = 12, 5

CHECKS = {
    **{word: {"use": "contains_keyword", "keyword": word} for word in ("the", "and", "refund", "sorry", "order")},
    "asked": {"use": "contains_keyword", "keyword": "how", "input_mapping": {"output": "input"}},
    "digits": {"use": "matches_regex", "pattern": r"\d+"},
    "link": {"use": "matches_regex", "pattern": "https?://"},
    "echo": {"use": "exact_match", "input_mapping": {"expected": "input"}},
    "json": {"use": "json_parsable"},
}


def backfill(spans: int, seed: int) -> Figures:
    """`spanjudge backfill` as a command with ten code evaluators, against one: in seconds, and in CPU seconds."""
    bodies, figures = list(harness.bodies(spans, seed)), {}
    for scope in ("trace", "span"):
        times = []
        for count in (1, 10):
            with scratch() as project:
                fill(project, bodies)
                monitor = {"scope": scope, "evaluators": list(CHECKS)[:count]}
                project.configure(json.dumps({"evaluators": CHECKS, "monitors": {"m": monitor}}))
                before_s = _children_cpu_s()
                times.append((timed_command(project, "backfill", "m"), _children_cpu_s() - before_s))
        for unit, one, ten in zip(("s", "cpu_s"), *times, strict=True):
            figures |= {f"{scope}_one_{unit}": one, f"{scope}_ten_{unit}": ten, f"{scope}_ratio_of_{unit}": ten / one}
    return figures


def live(seconds: int, seed: int) -> Figures:
    """The share of a core that the whole server uses while traces trickle in, each in a request of its own."""
    per_s, figures = SPANS_PER_S / SPANS_PER_TRACE, {}
    warm_up, count = int(per_s * 20), int(per_s * (20 + seconds))  # until the first traces have been quiet, and judged
    requests = split(harness.bodies(-(-count // 100) * 500, seed), SPANS_PER_TRACE)[:count]
    for monitors in (0, 1, 10):
        specs = {
            name: {"scope": "trace", "where": f"name <> '{name}'", "evaluators": [name]}
            for name in list(CHECKS)[:monitors]
        }
        with scratch() as project:
            project.configure(json.dumps({"evaluators": CHECKS, "monitors": specs}))
            server = project.serve()
            send = over_http(server.http_port)
            for number, body in enumerate(harness.paced(requests, per_s)):
                if number == warm_up:
                    began, before_s = time.monotonic(), harness.cpu_s(server)
                assert send(body)
            used = (harness.cpu_s(server) - before_s) / (time.monotonic() - began)
            figures[f"{monitors}_monitors_percent_of_a_core"] = 100 * used
            wait_for(lambda: stored(project, "annotations") >= monitors * count, 0.5)  # noqa: B023
    return figures


def beside_ingest(spans: int, seed: int) -> Figures:
    """Ingest at full speed with five code evaluators on every trace and an adaptive judge, against ingest alone.

    Traces are quiet after a second, so that the evaluators work while the spans still arrive.
    """
    bodies = list(harness.bodies(spans, seed))
    spans, checks = len(bodies) * harness.SPANS_PER_BODY, ["the", "asked", "digits", "echo", "json"]
    with scratch() as project:
        alone = until_stored(project, bodies, spans, partial(over_http, project.serve().http_port))
    with scratch() as project, mock_judge(latency_s=0.5, rps=0) as url:
        each_trace = {"scope": "trace", "quiet": "1s"}
        config = {
            "judges": {"default": {"model": "mock", "base_url": url}},
            "evaluators": CHECKS | {"judged": {"use": "hallucination"}},
            "monitors": {
                "checks": each_trace | {"evaluators": checks},
                "judge": each_trace | {"evaluators": ["judged"], "sample": 0.05, "adaptive": True},
            },
            "budget": {"calls_per_day": 100 * spans},
        }
        project.configure(json.dumps(config))
        server, traces = project.serve(), spans // SPANS_PER_TRACE
        began, before_s = time.perf_counter(), harness.cpu_s(server)
        beside = until_stored(project, bodies, spans, partial(over_http, server.http_port))
        jobs = project.store.workspace.state.database
        wait_for(lambda: stored(project, "annotations") >= len(checks) * traces, 0.1)
        wait_for(lambda: not jobs.rows("SELECT 1 FROM jobs LIMIT 1"), 0.1)
        project.store.writer.catch_up()
        return {
            "alone_spans_per_s": alone,
            "beside_spans_per_s": beside,
            "ratio": beside / alone,
            "all_spans_stored_s": spans / beside,
            "all_results_stored_s": time.perf_counter() - began,
            "server_cpu_us_per_trace": 1e6 * (harness.cpu_s(server) - before_s) / traces,
            "judged_traces": project.sql("SELECT count(score) FROM results WHERE name = 'judged'")[0][0],
        }


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
