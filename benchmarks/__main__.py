"""Times every feature through the interfaces that users call. docs/performance.md has the figures and their methods."""

import argparse
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    agent_workload,
    agents,
    bucket,
    clickhouse,
    conventions,
    evaluators,
    experiments,
    explain,
    footprint,
    harness,
    importing,
    ingest,
    large_content,
    monitors,
    one_pass,
    peers,
    remote,
    sampling,
    scale,
    topics,
)
from benchmarks.agent_workload import read_runs
from benchmarks.harness import Figures

LONG = ("bucket", "ten_million", "soak")


def benchmarks(options: argparse.Namespace) -> dict[str, Callable[[], Figures]]:
    seed = options.seed

    def size(full: int) -> int:
        return full // 10 if options.small else full

    found: dict[str, Callable[[], Figures]] = {}
    if options.mlflow:
        found["mlflow"] = lambda: peers.mlflow(options.mlflow.absolute(), size(20_000), seed)
    found["ingest"] = lambda: ingest.batches(size(500_000), seed)
    if options.phoenix:
        found["phoenix"] = lambda: peers.phoenix(options.phoenix.absolute(), size(5_000), seed)
    if venv := options.clickhouse:
        found["clickhouse"] = lambda: clickhouse.workload(venv.absolute(), size(200_000), seed)
        if options.agent_runs:
            found["clickhouse_agents"] = lambda: clickhouse.agent_traffic(venv.absolute(), options.agent_runs, size(16))
    if intents := options.intents:
        found["topic_quality"] = lambda: topics.quality(intents, seed)
        found["topic_scale"] = lambda: topics.scale(intents, size(100_000), seed)
    if labelled := options.labelled:
        found["adaptive_gain"] = lambda: sampling.gain(labelled, size(100_000), seed)
        found["adaptive_coverage"] = lambda: sampling.coverage(labelled, 20_000, seed, size(300))
        found["waiting_coverage"] = lambda: sampling.coverage_while_waiting(labelled, 20_000, seed, size(300))
        found["adaptive_alerts"] = lambda: sampling.alerts(labelled, size(30), seed)
        found["adaptive_backfill"] = lambda: sampling.end_to_end(labelled, size(100_000), seed)
        found["learned_accuracy"] = lambda: sampling.learned(labelled, seed)
        found["learned_backfill"] = lambda: sampling.learned_backfill(labelled, size(100_000), seed)
    if runs := options.agent_runs:
        found["agent_stages"] = lambda: ingest.stages(list(agent_workload.requests(read_runs(runs), size(32))))
        found["agent_agreement"] = lambda: agents.agreement(runs)
        found["agent_reliability"] = lambda: agents.reliability(runs)
        found["agent_backfill"] = lambda: agents.backfill(runs, size(30))
    return found | {
        "stages": lambda: ingest.stages(list(harness.bodies(size(300_000), seed))),
        "redaction": lambda: ingest.redacted(size(100_000), seed),
        "one_span_each": lambda: ingest.one_span_each(size(30_000), seed),
        "conventions": lambda: conventions.rates(size(50), seed),
        "live": lambda: monitors.live(size(300_000), seed),
        "latency": lambda: monitors.latency(size(20), seed),
        "backfill": lambda: monitors.backfill(size(300_000), seed),
        "ten_evaluators": lambda: one_pass.backfill(size(300_000), seed),
        "ten_monitors": lambda: one_pass.live(size(60), seed),
        "ingest_beside_monitors": lambda: one_pass.beside_ingest(size(1_000_000), seed),
        "judged_backfill": lambda: monitors.judged_backfill(size(1_500), seed),
        "sampled_backfill": lambda: monitors.sampled_backfill(size(1_000_000), seed),
        "large_targets": lambda: monitors.large_targets(size(10_000)),
        "limited_judge": lambda: evaluators.rate_limited_judge(size(1_500)),
        "refusing_judge": lambda: evaluators.refusing_judge(size(1_500)),
        "unlimited_judge": lambda: evaluators.unlimited_judge(size(10_000)),
        "code_evaluator": lambda: evaluators.code_evaluator(size(100_000)),
        "trajectory_matching": lambda: agents.matching(seed),
        "experiments": experiments.figures,
        "remote_reading": lambda: remote.reading(size(100_000), seed),
        "footprint": footprint.start_and_idle,
        "importing": lambda: importing.formats(size(200_000), seed),
        "large_content": lambda: large_content.peaks(size(100), seed),
        "explain_accuracy": lambda: explain.accuracy(size(16), seed),
        "explain_speed": lambda: explain.speed(size(100_000), seed),
        "bucket": lambda: bucket.transfers(size(1_000_000), seed),
        "pages": lambda: scale.pages(size(1_000_000), seed),
        "ten_million": lambda: scale.large_store(size(10_000_000), seed),
        "soak": lambda: footprint.soak(size(20), seed),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all but {', '.join(LONG)}")
    parser.add_argument("--small", action="store_true", help="a tenth of each size")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="by default, a new one")
    parser.add_argument("--mlflow", type=Path, metavar="VENV", help="an environment with mlflow")
    parser.add_argument("--phoenix", type=Path, metavar="VENV", help="one with arize-phoenix, openai and psutil")
    parser.add_argument("--clickhouse", type=Path, metavar="VENV", help="one for clickhouse_peer.py")
    parser.add_argument("--agent-runs", type=Path, metavar="FILE", help="τ-bench's gpt-4o-airline.json, or its .gz")
    parser.add_argument("--intents", type=Path, metavar="FILE", help="gzipped JSON Lines of input and expected_label")
    parser.add_argument("--labelled", type=Path, metavar="DIR", help="with hallucination and correctness.jsonl.gz")
    options = parser.parse_args()
    known = benchmarks(options)
    if unknown := set(options.names) - known.keys():
        parser.error(f"there is no {', '.join(unknown)}; choose from {', '.join(known)}")
    names = options.names or [name for name in known if name not in LONG]
    if len(names) > 1:  # each in a process of its own, since what one leaves on the heap slows the next
        given = {"--seed": options.seed, "--mlflow": options.mlflow, "--phoenix": options.phoenix}
        given |= {"--agent-runs": options.agent_runs, "--intents": options.intents}
        given |= {"--labelled": options.labelled, "--clickhouse": options.clickhouse}
        flags = [f"{flag}={value}" for flag, value in given.items() if value is not None] + ["--small"] * options.small
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], check=True)
        return
    (name,) = names
    print("seed", options.seed, flush=True)
    for figure, value in known[name]().items():
        print(f"{name:16} {figure:42} {value:12,.{0 if abs(value) >= 100 else 2}f}")


if __name__ == "__main__":
    main()
