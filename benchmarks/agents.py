"""The keyless agent checks on τ-bench's recorded airline runs: whether they are right, and how fast."""

import json
import random
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import agent_workload
from benchmarks.harness import Figures, scratch, timed_command, watch
from benchmarks.monitors import fill
from spanjudge.evaluators import TrajectoryMatch
from spanjudge.experiments import run_eval_suite
from tests.project import Project

# A run's reward says whether the airline's database ended as it should, which only these tools change.
WRITING = ["book_reservation", "cancel_reservation", "send_certificate"]
WRITING += [f"update_reservation_{part}" for part in ("flights", "baggages", "passengers")]
TRAJECTORY = {"use": "trajectory", "order": "any", "extra": "forbid", "only": WRITING}


def agreement(path: Path) -> Figures:
    """Each run is imported as spans, and judged as a session by a backfill."""
    runs = {agent_workload.session_id(run): run for run in agent_workload.read_runs(path)}
    evaluators = {
        "trajectory": TRAJECTORY | {"input_mapping": {"expected": "attributes.expected_calls"}},
        "no_tool_errors": {"use": "no_tool_errors"},
        "no_loops": {"use": "no_loops"},
    }
    with scratch() as project:
        fill(project, list(agent_workload.requests(list(runs.values()))))
        monitors = {"m": {"scope": "session", "evaluators": list(evaluators)}}
        project.configure(json.dumps({"evaluators": evaluators, "monitors": monitors}))
        timed_command(project, "backfill", "m")
        scores = {name: _scores(project, name) for name in evaluators}
    with_errors = {id for id, run in runs.items() if any(map(_is_tool_error, run["traj"]))}
    flagged = {id for id, score in scores["no_tool_errors"].items() if not score}
    return {
        "runs": len(runs),
        "scored_by_all": min(map(len, scores.values())),
        "trajectory_agrees_with_reward": sum(scores["trajectory"].get(id) == run["reward"] for id, run in runs.items()),
        "runs_with_a_tool_error": len(with_errors),
        "no_tool_errors_flags_rightly": len(flagged & with_errors),
        "no_tool_errors_flags_wrongly": len(flagged - with_errors),
        "no_loops_flags": sum(not score for score in scores["no_loops"].values()),
    }


def _scores(project: Project, name: str) -> dict[str, float]:
    return dict(project.sql("SELECT session_id, score FROM results WHERE name = ? AND status = 'ok'", name))


def _is_tool_error(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "tool" and message["content"].startswith("Error"))


def reliability(path: Path) -> Figures:
    """The recorded rewards, replayed as a suite's repetitions. τ-bench published 0.420, 0.273, 0.220 and 0.200."""
    rewards = defaultdict(list)
    for run in agent_workload.read_runs(path):
        rewards[str(run["task_id"])].append(run["reward"])
    metrics = {"reward": lambda output: output}
    experiment = run_eval_suite(
        "replay", list(rewards), lambda id: rewards[id].pop(), metrics, repetitions=4
    ).experiment
    figures = {f"pass_hat_{k}": experiment.pass_hat_k("reward", k).mean for k in range(1, 5)}
    return figures | {"pass_at_4": experiment.pass_at_k("reward", 4).mean, "flaky": len(experiment.flaky("reward"))}


def backfill(path: Path, copies: int) -> Figures:
    """`spanjudge backfill` on traces as a command, so with its start."""
    figures = {}
    with scratch() as project:
        fill(project, list(agent_workload.requests(agent_workload.read_runs(path), copies)))
        ((traces,),) = project.sql("SELECT count(*) FROM traces")
        for name in ("no_loops", "no_tool_errors"):
            watch(project, {"use": name}, scope="trace")
            figures[f"{name}_traces_per_s"] = traces / timed_command(project, "backfill", "m")
    return figures


def matching(seed: int, calls: int = 1_000) -> Figures:
    """Milliseconds to match calls of one tool, shuffled: the best of five. In `overlapping`, many fit each expected."""
    rng = random.Random(seed)
    arguments = [{"id": n} | {key: rng.randrange(3) for key in "abcd"} for n in range(calls)]
    partial = [{key: each[key] for key in rng.sample("abcd", rng.randint(1, 4))} for each in arguments]
    made = [{"name": "tool", "arguments": json.dumps(each)} for each in arguments]
    cases = {
        "in_order": (TrajectoryMatch(), arguments),
        "any_order": (TrajectoryMatch(order="any"), rng.sample(arguments, calls)),
        "any_order_subset": (TrajectoryMatch(order="any", arguments="subset"), rng.sample(arguments, calls)),
        "overlapping": (TrajectoryMatch(order="any", arguments="subset"), rng.sample(partial, calls)),
    }
    figures = {}
    for name, (evaluator, wanted) in cases.items():
        expected, times = [{"name": "tool", "arguments": each} for each in wanted], []
        for _ in range(5):
            began = time.perf_counter()
            assert evaluator.evaluate(tool_calls=made, expected=expected).score == 1
            times.append(time.perf_counter() - began)
        figures[f"{name}_ms"] = min(times) * 1_000
    return figures
