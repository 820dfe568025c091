"""What it costs to have around: start times, an idle server, and a long trickle."""

import statistics
import subprocess
import sys
import time

from benchmarks import harness
from benchmarks.harness import KEYWORD, Figures, scratch, timed_command
from benchmarks.ingest import split

IDLE_S = 20


def start_and_idle() -> Figures:
    with scratch(KEYWORD) as project:
        figures = {"help_s": min(timed_command(project, "--help") for _ in range(5))}
        timed_import = "import time; began = time.perf_counter(); import spanjudge; print(time.perf_counter() - began)"
        figures["import_s"] = float(subprocess.check_output([sys.executable, "-c", timed_import]))
        began = time.perf_counter()
        server = project.serve()
        figures["start_to_ready_s"] = time.perf_counter() - began
        server.export(next(harness.bodies(500, 0)))
        time.sleep(IDLE_S / 2)
        before = harness.cpu_s(server)
        time.sleep(IDLE_S)
        figures["idle_cpu_percent"] = 100 * (harness.cpu_s(server) - before) / IDLE_S
        figures["idle_mb"] = harness.memory_mb(server)
        figures["sql_command_s"] = timed_command(project, "sql", "SELECT count(*) FROM spans")
    return figures


def soak(minutes: int, seed: int) -> Figures:
    """100 spans a second in 10 requests, a monitor, and a reader each second. The medians of each quarter."""
    with scratch(KEYWORD) as project:
        server, data = project.serve(), project.store.folder.path

        def measure() -> Figures:
            began = time.perf_counter()
            project.store.reader.rows(
                "SELECT kind, avg(score) FROM spans JOIN annotations USING (trace_id, span_id) GROUP BY 1"
            )
            query_ms = (time.perf_counter() - began) * 1_000
            tables = project.store.folder.tables.values()
            return {
                "query_ms": query_ms,
                "files": sum(len(table.files()) for table in tables),
                "files_on_disk": len(list(data.glob("*/*.parquet"))),
                "log_files": len(list(data.glob("*/_delta_log/*"))),
                "memory_mb": harness.memory_mb(server),
            }

        with harness.sampled(measure) as samples:
            for body in harness.paced(split(harness.bodies(6_000 * minutes, seed), 10), 10):
                server.export(body)
    quarters = [samples[n * len(samples) // 4 : (n + 1) * len(samples) // 4] for n in range(4)]
    return {
        f"{name}_quarter_{number}": statistics.median(sample[name] for sample in quarter)
        for name in samples[0]
        for number, quarter in enumerate(quarters, 1)
    }
