"""What it costs to have around: start times, an idle server, and a long trickle."""

import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness
from benchmarks.evaluators import mock_judge
from benchmarks.harness import KEYWORD, Figures, scratch, timed_command
from benchmarks.ingest import split
from benchmarks.pages import fetch
from spanjudge.storage.compaction import FULL_BYTES
from spanjudge.storage.schema import CONTENT
from spanjudge.storage.within import Between
from tests.server import Server

IDLE_S = 20


def start_and_idle() -> Figures:
    with scratch() as project:
        figures = {"help_s": min(timed_command(project, "--help") for _ in range(5))}
    timed_import = "import time; began = time.perf_counter(); import spanjudge; print(time.perf_counter() - began)"
    figures["import_s"] = float(subprocess.check_output([sys.executable, "-c", timed_import]))
    with mock_judge(latency_s=0, rps=0) as url:
        shared = {
            "judges": {"default": {"model": "mock", "base_url": url}},
            "evaluators": {"code": KEYWORD, "judged": {"use": "hallucination"}},
        }
        monitors = {
            "no_monitor": {},
            "monitor": {"m": {"evaluators": ["code"]}},
            "filter": {"m": {"evaluators": ["code"], "where": "kind = 'LLM'"}},
            "judge": {"m": {"evaluators": ["judged"], "scope": "trace", "quiet": 1}},
        }
        for name, own in monitors.items():
            figures |= {f"{name}_{key}": value for key, value in _idle(shared | {"monitors": own}).items()}
    return figures


def _idle(config: dict[str, object]) -> Figures:
    """A server that has taken and evaluated some spans."""
    with scratch() as project:
        project.configure(json.dumps(config))
        began = time.perf_counter()
        server = project.serve()
        start_s = time.perf_counter() - began
        server.export(next(harness.bodies(500, 0)))
        time.sleep(IDLE_S / 2)
        before = harness.cpu_s(server)
        time.sleep(IDLE_S)
        return {
            "start_to_ready_s": start_s,
            "idle_cpu_percent": 100 * (harness.cpu_s(server) - before) / IDLE_S,
            "idle_mb": _alone_mb(server),
            "sql_command_s": timed_command(project, "sql", "SELECT count(*) FROM spans"),
        }


def _alone_mb(server: Server) -> float:
    """PSS, without its discount for the libraries that this process has loaded too, which is about 20 MB."""
    maps = defaultdict(list)
    for process in harness.processes(server):
        for mapped in process.memory_maps():
            maps[mapped.path].append(mapped)
    return (
        sum(
            sum(each.anonymous for each in same) + max(each.rss - each.anonymous for each in same)
            for same in maps.values()
        )
        / 1e6
    )


def soak(minutes: int, seed: int) -> Figures:
    """100 spans a second in 10 requests, a monitor, and readers each second. The medians of each quarter."""
    with scratch(KEYWORD) as project:
        server, reader, data = project.serve(), project.store.reader, project.store.folder.path
        joined = "SELECT kind, avg(score) FROM spans JOIN annotations USING (trace_id, span_id) GROUP BY 1"

        def measure() -> Figures:
            (newest,) = json.loads(fetch(server.url, "/v1/traces?limit=1"))["data"] or [None]
            last_minute = Between(time.time_ns() // 1_000 - 60_000_000)
            files = [file for table in project.store.folder.tables.values() for file in table.files()]
            return {
                "newest_50_ms": _ms(lambda: fetch(server.url, "/v1/traces")),
                "open_trace_ms": _ms(lambda: newest and fetch(server.url, f"/traces/{newest['trace_id']}")),
                "last_minute_ms": _ms(lambda: reader.rows(joined, within=dict.fromkeys(CONTENT, last_minute))),
                "whole_store_ms": _ms(lambda: reader.rows(joined)),
                "small_files": sum(file.size < FULL_BYTES for file in files),
                "full_files": sum(file.size >= FULL_BYTES for file in files),
                "files_on_disk": len(list(data.glob("*/*.parquet"))),
                "log_files": len(list(data.glob("*/_delta_log/*"))),
                "log_mb": sum(_size(path) for path in data.glob("*/_delta_log/*")) / 1e6,
                "sqlite_mb": sum(_size(path) for path in data.glob("*.db*")) / 1e6,
                "memory_mb": harness.memory_mb(server),
            }

        with harness.sampled(measure) as samples:
            for body in harness.paced(split(harness.bodies(6_000 * minutes, seed), 10), 10):
                server.export(body)
        merged = [file for file in project.store.folder.tables["spans"].files() if file.size >= FULL_BYTES]
    quarters = [samples[n * len(samples) // 4 : (n + 1) * len(samples) // 4] for n in range(4)]
    return {
        f"{name}_quarter_{number}": statistics.median(sample[name] for sample in quarter)
        for name in samples[0]
        for number, quarter in enumerate(quarters, 1)
    } | ({"compacted_bytes_per_span": sum(f.size for f in merged) / sum(f.rows for f in merged)} if merged else {})


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # it was trimmed just now
        return 0


def _ms(query: Callable[[], object]) -> float:
    began = time.perf_counter()
    query()
    return (time.perf_counter() - began) * 1_000
