"""A large store: the UI at a million spans, and what ten million do to reads and to rates."""

import json
import statistics
import time

from benchmarks import harness
from benchmarks import pages as page_timings
from benchmarks.harness import KEYWORD, Figures, over_http, scratch, timed_command, wait_for
from benchmarks.ingest import until_stored
from benchmarks.monitors import until_annotated
from spanjudge import Store, exact_match, run_experiment
from tests.project import Project
from tests.server import Server

MONITOR = {"where": "kind = 'LLM'", "sample": 0.1}
PROBE_SPANS = 500_000
EXAMPLES = 1_000


def filled(project: Project, spans: int, seed: int) -> tuple[Server, Figures]:
    """A server that has taken so many spans, with a tenth of the model calls evaluated."""
    harness.watch(project, KEYWORD, **MONITOR)
    server = project.serve()
    with harness.sampled(lambda: harness.memory_mb(server), 2) as memory:
        rate = until_stored(project, harness.bodies(spans, seed), spans, lambda: over_http(server.http_port))
        began = time.perf_counter()
        wait_for(lambda: _is_still(project))
    figures = {"fill_spans_per_s": rate, "compressed_again_s": time.perf_counter() - began}
    figures["bytes_per_span"] = sum(file.size for file in project.store.folder.tables["spans"].files()) / spans
    return server, figures | {"peak_mb": max(memory)}


def pages(spans: int, seed: int) -> Figures:
    with scratch() as project:
        server, figures = filled(project, spans, seed)
        timings = page_timings.time_pages(server.url)
        _add_topics_and_experiments(server)
        timings += page_timings.time_pages(server.url, skip={each.name for each in timings})
        for each in timings:
            figures |= {f"{each.name} (ms)": each.median_ms, f"{each.name}, first (ms)": each.first_ms}
        for name, (median_ms, worst_ms) in page_timings.time_acks(server.url).items():
            figures |= {f"ack, {name} (ms)": median_ms, f"worst ack, {name} (ms)": worst_ms}
    return figures


def large_store(spans: int, seed: int) -> Figures:
    with scratch() as project:
        server, figures = filled(project, spans, seed)
        files = project.store.folder.tables["spans"].files()
        middle = files[len(files) // 2].bounds["seq"][0]
        ((trace_id,),) = project.sql("SELECT trace_id FROM spans WHERE seq = ?", middle)
        paths = {
            "open_trace": f"/traces/{trace_id}",
            "newest_50_traces": "/v1/traces",
            "newest_50_spans": "/v1/spans",
            "report_7_days": "/v1/monitors/m/report?since=7d&by=day",
            "overview": "/overview",
            "overview_traffic": "/parts/traffic",
            "overview_usage": "/parts/usage",
            "overview_scores": "/parts/scores?monitor=m",
        }
        for name, path in paths.items():
            times_ms = [_fetch_ms(server, path) for _ in range(6)]
            figures |= {f"{name}_first_ms": times_ms[0], f"{name}_ms": statistics.median(times_ms[1:])}
        figures["report_command_s"] = timed_command(project, "report", "m", "--since", "7d", "--by", "day")
        figures["status_command_s"] = timed_command(project, "status")
        server.stop()
        return figures | _rates_beside_empty(project, seed + 1)


def _add_topics_and_experiments(server: Server) -> None:
    """A topic for every trace, and two experiments that differ on a tenth of their examples."""
    store = Store(server.url)
    store.workspace.topics.fit(embed="tfidf")
    cases = [{"id": str(n), "input": f"question {n}", "expected": f"QUESTION {n}"} for n in range(EXAMPLES)]
    for task in (lambda input: input.upper(), lambda input: input if input.endswith("7") else input.upper()):
        run_experiment(cases, task, [exact_match()], store=store, print_summary=False)


def _rates_beside_empty(large: Project, seed: int) -> Figures:
    """With no monitor, then with one on every span, then on every trace. The machine drifts, so the two take turns."""
    figures = {}
    for number, scope in enumerate((None, "span", "trace")):
        name, bodies = f"{scope}_monitor" if scope else "ingest", list(harness.bodies(PROBE_SPANS, seed + number))
        with scratch() as empty:
            in_empty = _rate(empty, bodies, scope)
        figures[name] = _rate(large, bodies, scope)
        figures[f"{name}_share_of_empty"] = figures[name] / in_empty
    return figures


def _rate(project: Project, bodies: list[bytes], scope: str | None) -> float:
    if scope:
        monitor = {"scope": scope, "quiet": 1, "evaluators": [scope]}
        project.configure(json.dumps({"evaluators": {scope: KEYWORD}, "monitors": {scope: monitor}}))
        return until_annotated(project, bodies, 5 if scope == "trace" else 1)["spans_per_s"]
    project.configure("{}")
    server = project.serve()
    rate = until_stored(project, bodies, PROBE_SPANS, lambda: over_http(server.http_port))
    server.stop()
    return rate


def _is_still(project: Project) -> bool:
    """Whether the results are all there, and the files compressed again."""
    tables = project.store.folder.tables.values()
    before = [table.files() for table in tables]
    time.sleep(12)
    return [table.files() for table in tables] == before


def _fetch_ms(server: Server, path: str) -> float:
    page_timings.fetch(server.url, "/v1/annotations", {"data": []})  # empties the server's short memory of totals
    began = time.perf_counter()
    page_timings.fetch(server.url, path)
    return (time.perf_counter() - began) * 1_000
