"""The bytes that backups send to a real S3 server on loopback, and that queries fetch from it. Needs `minio`."""

import itertools
import json
import os
import statistics

from benchmarks import harness
from benchmarks.evaluators import mock_judge
from benchmarks.harness import KEYWORD, Figures, scratch, timed_command
from benchmarks.monitors import fill, tighten
from tests.s3 import BUCKET, s3_server

ROUNDS = 10  # each adds 1%. Compaction merges files in some, which are then sent again.
URL = f"s3://{BUCKET}/benchmark"


def transfers(spans: int, seed: int) -> Figures:
    """A judge has seen a tenth of the traces, so the reply cache is part of it, and a check all model calls."""
    with scratch() as project, s3_server(project.path / "s3") as s3, mock_judge(latency_s=0, rps=0) as judge:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(s3.env)
        config = {
            "judges": {"default": {"model": "mock", "base_url": judge}},
            "budget": {"calls_per_day": spans},
            "evaluators": {"judged": {"use": "hallucination"}, "checked": KEYWORD},
            "monitors": {
                "m": {"scope": "trace", "evaluators": ["judged"], "sample": 0.1},
                "all": {"evaluators": ["checked"], "where": "kind = 'LLM'"},
            },
        }
        project.configure(json.dumps(config))

        def grow(count: int, seed: int) -> None:
            bodies = harness.bodies(count, seed)
            while some := list(itertools.islice(bodies, 50)):
                fill(project, some)
            for monitor in config["monitors"]:
                timed_command(project, "backfill", monitor)
            tighten(project)

        def moved(*command: str) -> tuple[int, int]:
            """The bytes of the requests' bodies, and of the replies'."""
            s3.reset()
            timed_command(project, *command)
            return sum(each.sent for each in s3.exchanges), sum(each.received for each in s3.exchanges)

        grow(spans, seed)
        whole, _ = moved("backup", URL)
        figures = {"first backup, MB": whole / 1e6, "nothing new, % sent": 100 * moved("backup", URL)[0] / whole}
        for title, command in {
            "count by model": ("sql", "SELECT model, count(*) FROM spans GROUP BY 1"),
            "report": ("report", "m", "--by", "model"),
            "explain": ("explain", "m"),
        }.items():
            figures[f"{title}, % fetched"] = 100 * moved(*command, "--data", URL)[1] / whole
        shares = []
        for number in range(1, ROUNDS + 1):
            grow(max(spans // 100, harness.SPANS_PER_BODY), seed + number)
            shares.append(100 * moved("backup", URL)[0] / whole)
        ((trace_id,),) = project.sql("SELECT trace_id FROM results WHERE name = 'judged' ORDER BY 1 LIMIT 1")
        timed_command(project, "delete", "--where", f"trace_id = '{trace_id}'", "--yes")
        return figures | {
            "second backup with 1% new, % sent": shares[0],
            f"median of {ROUNDS} such backups, % sent": statistics.median(shares),
            "largest of them, % sent": max(shares),
            "after erasing one trace, % sent": 100 * moved("backup", URL)[0] / whole,
        }
