"""`export` and `import` in each format, at two sizes: spans a second of CPU time, and the command's peak memory."""

import csv
import json
import os
import re
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.harness import KEYWORD, Figures, scratch
from tests.project import Project


def formats(spans: int, seed: int) -> Figures:
    figures = {}
    for size, count in (("tenth", spans // 10), ("full", spans)):
        with scratch(KEYWORD) as project:
            with (project.path / "otlp.pb").open("wb") as file:
                file.writelines(len(body).to_bytes(4) + body for body in harness.bodies(count, seed))
            runs = {"import_otlp": _run(project, "import", "otlp.pb")}
            _run(project, "backfill", "m")
            for ending in ("parquet", "jsonl", "csv"):
                runs[f"export_{ending}"] = _run(project, "export", f"own.{ending}")
            _write_others(project.path)
            for name in ("own.parquet", "own.jsonl", "own.csv", "phoenix.jsonl", "langfuse.csv"):
                runs[f"import_{name.replace('.', '_')}"] = _run(project, "import", name, "--data", f"of-{name}")
        for name, (cpu_s, peak_mb) in runs.items():
            figures |= {f"{name}_{size}_spans_per_cpu_s": count / cpu_s, f"{name}_{size}_peak_mb": peak_mb}
    return figures


def _run(project: Project, *arguments: str) -> tuple[float, float]:
    """Linux only. `ru_maxrss` would start from this process's own peak."""
    peak_kib = 0
    with project.spawn(*arguments) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kib = int(found[1])
            time.sleep(0.02)
        _, status, usage = ended
        assert status == 0, process.stderr.read()
    return usage.ru_utime + usage.ru_stime, peak_kib * 1_024 / 1e6


def _write_others(folder: Path) -> None:
    """The same spans as Phoenix's REST API and Langfuse's export to a bucket have them."""
    with (folder / "phoenix.jsonl").open("w") as phoenix, (folder / "langfuse.csv").open("w", newline="") as langfuse:
        table = csv.writer(langfuse)
        table.writerow(["id", "trace_id", "parent_observation_id", "type", "start_time", "end_time", "input", "output"])
        for part in pq.ParquetFile(folder / "own.parquet", buffer_size=1 << 20, pre_buffer=False).iter_batches(128):
            for row in part.to_pylist():
                span = {key: row[key] for key in ("name", "parent_id", "start_time", "end_time")}
                span |= {"context": {key: row[key] for key in ("trace_id", "span_id")}, "status_code": row["status"]}
                phoenix.write(json.dumps(span | {"attributes": json.loads(row["attributes"])}, default=str) + "\n")
                ids, kind = (row["span_id"], row["trace_id"], row["parent_id"]), row["model"] and "GENERATION"
                texts = (row["input_messages"] or row["input"], row["output"])
                table.writerow([*ids, kind or "SPAN", row["start_time"], row["end_time"], *texts])
