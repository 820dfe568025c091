"""Ingest, disk and queries beside a Rust collector with ClickHouse, on the same requests and in the same run."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import agent_workload, harness
from benchmarks.harness import Figures
from benchmarks.ingest import until_stored
from benchmarks.workload import Workload
from spanjudge.collector.checking import check

ROUNDS = 3
QUIET_S = 90

# The peer's three queries. Agent traffic has no `user.id`, so `filter_to_pandas` asks for a key that every span has.
QUERIES = {
    "by_model": "SELECT model, sum(prompt_tokens) FROM spans GROUP BY model",
    "by_attribute": "SELECT count(*) FROM spans WHERE (attributes ->> 'user.id') = 'user-7'",
    "rare_word": "SELECT count(*) FROM spans WHERE output ILIKE '%zzqx%'",
}


def workload(venv: Path, spans: int, seed: int) -> Figures:
    return _beside(venv, list(Workload(seed).requests(spans)), "attributes['session.id'] = 'session-7'")


def agent_traffic(venv: Path, runs: Path, copies: int) -> Figures:
    bodies = list(agent_workload.requests(agent_workload.read_runs(runs), copies))
    return _beside(venv, bodies, "attributes['gen_ai.conversation.id'] = 'task-7-trial-0'")


def _beside(venv: Path, bodies: list[bytes], where: str) -> Figures:
    """The sides take turns, and each figure is a median. Our disk and queries are of the last round."""
    spans = sum(check(body, "spans", "protobuf").received for body in bodies)
    theirs, rates, cpu_us = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for number, body in enumerate(bodies):
            Path(folder, f"{number:06}.pb").write_bytes(body)
        for left in reversed(range(ROUNDS)):
            peer = [venv / "bin/python", Path(__file__).with_name("clickhouse_peer.py"), folder]
            theirs.append(json.loads(subprocess.check_output(peer, stderr=subprocess.DEVNULL)))
            with harness.scratch() as project:
                server = project.serve()
                server.request("GET", "/")  # the UI loads after the start
                time.sleep(1)  # as the peer does
                before_s = harness.cpu_s(server) + time.process_time()
                rates.append(until_stored(project, bodies, spans, lambda: harness.over_http(server.http_port)))  # noqa: B023
                cpu_us.append((harness.cpu_s(server) + time.process_time() - before_s) / spans * 1e6)
                if not left:
                    store, ended = project.store, time.monotonic()
                    queries = {name: lambda sql=sql: store.sql(sql) for name, sql in QUERIES.items()}  # noqa: B023
                    queries["filter_to_pandas"] = lambda: store.spans(where)  # noqa: B023
                    ours = {f"fresh_{name}_ms": _median_ms(query) for name, query in queries.items()}
                    time.sleep(max(ended + QUIET_S - time.monotonic(), 0))
                    files = (file for file in store.folder.path.rglob("*") if file.is_file())
                    ours["bytes_per_span"] = sum(file.stat().st_size for file in files) / spans
                    ours |= {f"{name}_ms": _median_ms(query) for name, query in queries.items()}
    ours |= {"spans_per_s": statistics.median(rates), "cpu_us_per_span": statistics.median(cpu_us)}
    for name in theirs[0]:
        ours[f"clickhouse_{name}"] = figure = statistics.median(each[name] for each in theirs)
        ours[f"ratio_{name}"] = ours[name] / figure
    return dict(sorted(ours.items()))


def _median_ms(query: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        query()
        return (time.perf_counter() - began) * 1_000

    return statistics.median(once() for _ in range(ROUNDS))
