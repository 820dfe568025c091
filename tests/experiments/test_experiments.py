import asyncio
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from spanjudge import (
    RelevanceEvaluator,
    UsageError,
    add_traces,
    as_experiment_evaluator,
    compare_experiments,
    compare_pairwise,
    create_dataset,
    evaluate_experiment,
    exact_match,
    get_experiment,
    run_experiment,
)

EXAMPLES = [{"id": f"e{n}", "input": {"n": n}, "output": n * 2, "metadata": {"factor": 2}} for n in range(6)]


class TooFast(Exception):
    response = SimpleNamespace(headers={"retry-after": "0.01"})


@pytest.fixture
def dataset(project):
    return create_dataset(name="doubles", examples=EXAMPLES)


async def by_parts(n, factor):
    return n * factor


@pytest.mark.parametrize(
    "task",
    [
        by_parts,
        lambda input, metadata: input["n"] * metadata["factor"],
        lambda example: example["input"]["n"] * 2,
        lambda anything: anything["n"] * 2,
        lambda **fields: fields["expected"],
    ],
)
def test_a_task_takes_its_arguments_by_name(task, project):
    experiment = run_experiment(EXAMPLES, task, [exact_match()], dry_run=3)

    assert experiment.scores("exact_match") == {"e0": 1, "e1": 1, "e2": 1}
    assert list(project.path.iterdir()) == []


def test_a_parameter_that_names_nothing_is_one_error():
    with pytest.raises(UsageError, match="nothing for the parameter 'facter'"):
        run_experiment(EXAMPLES, lambda n, facter: n, dry_run=True)


def test_runs_are_stored_with_the_version_that_they_used(dataset, capsys):
    async def accurate(args):
        return {"label": "accurate", "score": args.output == args.expected, "explanation": "whole 🙂"}

    evaluators = [as_experiment_evaluator(name="accuracy", kind="CODE", evaluate=accurate), lambda output: 1 / output]
    experiment = run_experiment(dataset, lambda n: n * 2 + 0 // (n - 5), evaluators, repetitions=2)
    create_dataset("doubles", ["another"])
    stored = get_experiment(experiment_id=experiment.id)

    assert stored == experiment
    assert (stored.dataset, stored.dataset_version, len(stored.runs)) == ("doubles", 1, 12)
    assert [(row["n"], row["errors"]) for row in stored.summary()] == [(10, 0), (8, 2)]
    assert list(stored.to_dataframe()["eval.accuracy.score"].isna()) == [False] * 10 + [True] * 2
    assert "12 runs, 2 with an error" in capsys.readouterr().out


def test_the_private_fields_of_a_response_are_not_stored(dataset):
    response = make_dataclass("Response", ["output", "_client"])("Hi", "a key")
    stored = get_experiment(run_experiment(dataset, lambda: response).id)
    assert stored.runs["e0#1"].output == {"output": "Hi"}


def test_a_task_cannot_change_the_input_of_the_next_repetition():
    def chat(input):
        input.append("reply")
        return len(input)

    experiment = run_experiment([{"input": ["Hi"]}], chat, repetitions=2, dry_run=True)
    assert [run.output for run in experiment.runs.values()] == [2, 2]


def test_evaluating_again_runs_no_task_and_repeats_no_judgement(dataset, judge):
    calls, together = [], threading.Barrier(3, timeout=30)
    first = run_experiment(dataset, lambda n: calls.append(n) or n * 2, [exact_match()])
    evaluators = {"fits": RelevanceEvaluator(judge.judge()), "parallel": lambda: together.wait() >= 0}
    evaluate_experiment(experiment=first, evaluators=evaluators, concurrency=3)
    again = evaluate_experiment(first.id, evaluators, concurrency=3)

    assert (len(calls), judge.calls) == (6, 6)
    assert {row["name"]: row["mean"] for row in again.summary()} == {"exact_match": 1, "fits": 1, "parallel": 1}
    assert list(first.directions) == ["exact_match"]


def test_rate_limit_errors_wait_and_retry_and_other_errors_do_not():
    calls = []

    def task(n):
        calls.append((n, time.monotonic()))
        if n == 5:
            raise ValueError
        if sum(n == earlier for earlier, _ in calls) < 3:
            raise TooFast
        return n

    async def limited(output):
        if not refused:
            refused.append(output)
            raise TooFast
        return True

    refused = []
    experiment = run_experiment(EXAMPLES, task, [limited], rate_limit_errors=TooFast, concurrency=1, dry_run=6)

    assert Counter(n for n, _ in calls) == {0: 3, 1: 3, 2: 3, 3: 3, 4: 3, 5: 1}
    assert calls[1][1] - calls[0][1] >= 0.009
    assert len(experiment.scores("limited")) == 5


@pytest.mark.parametrize("is_async", [False, True])
def test_a_duration_leaves_out_refused_attempts_and_the_wait_for_a_thread(is_async, monkeypatch):
    calls = []
    monkeypatch.setattr("spanjudge.experiments.execution.time", SimpleNamespace(perf_counter=lambda: len(calls)))

    def task(n):
        calls.append(n)
        if len(calls) == 1:
            raise TooFast

    async def async_task(n):
        task(n)

    experiment = run_experiment(EXAMPLES, async_task if is_async else task, rate_limit_errors=TooFast, dry_run=6)

    assert [run.duration_ms for run in experiment.runs.values()] == [1_000] * 6


def test_the_same_score_over_more_repetitions_is_no_flip():
    once, thrice = (run_experiment(["a"], str, {"e": lambda output: 1.4}, repetitions=n, dry_run=1) for n in (1, 3))

    assert compare_experiments(once, thrice)["e"].flipped == []


def test_runs_without_a_rival_do_not_hide_that_the_judge_failed(judge):
    inputs = [f"q{n}" for n in range(50)]
    before = run_experiment(inputs, lambda input: input, dry_run=10)
    after = run_experiment(inputs, lambda input: input if input < "q3" else input.upper(), dry_run=50)
    judge.respond = "not JSON"

    preference = compare_pairwise(before, after, judge.judge())

    assert (preference.ties, preference.verdict) == (3, "inconclusive")


def test_a_limit_that_never_lifts_ends_in_errors():
    calls = []

    async def task(n):
        calls.append(n)
        raise TooFast

    experiment = run_experiment(EXAMPLES, task, rate_limit_errors=[TooFast], concurrency=1, dry_run=6)

    assert {run.error for run in experiment.runs.values()} == {"TooFast"}
    assert len(calls) == 8 + 5


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_finished_runs_survive_and_resume_does_only_the_rest(stop, dataset, project):
    script = """if True:
        import threading, spanjudge
        task = lambda n: n * 2 if n < 4 else threading.Event().wait()
        spanjudge.run_experiment(spanjudge.get_dataset("doubles"), task)
    """
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        while not any(each["runs"] == 4 for each in project.store.workspace.experiments.recent()):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(stop)
        hint = process.stderr.read()
    (listed,), calls = project.store.workspace.experiments.recent(), []
    resumed = run_experiment(dataset, lambda n: calls.append(n) or n * 2, [exact_match()], resume=listed["id"])

    assert (f"resume={listed['id']!r}" in hint) == (stop == signal.SIGINT)
    assert calls == [4, 5]
    assert get_experiment(resumed.id).scores("exact_match") == {example["id"]: 1 for example in EXAMPLES}
    with pytest.raises(UsageError, match="ran on other examples"):
        run_experiment(["other"], str, resume=resumed.id)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_interrupt_keeps_what_had_not_been_saved_yet(is_async, dataset):
    def task(n):
        if n == 3:
            raise KeyboardInterrupt
        return n

    async def async_task(n):
        await asyncio.sleep(0)
        return task(n)

    with pytest.raises(KeyboardInterrupt):
        run_experiment(dataset, async_task if is_async else task, experiment_name="stopped", concurrency=1)
    assert [run.output for run in get_experiment("stopped").runs.values()] == [0, 1, 2]


def test_each_run_is_a_trace_that_monitors_pass_over_unless_they_name_its_project(dataset, project):
    def task(n):
        random.seed(0)
        return f"{trace.get_current_span().get_span_context().trace_id:032x}" + "!" * (0 // n)

    project.configure("""
        evaluators: {any: {use: json_parsable}, own: {use: json_parsable}}
        monitors:
          all: {evaluators: [any]}
          experiments: {where: "project = 'spanjudge-experiments'", evaluators: [own]}
    """)
    runs = list(run_experiment(dataset, task).runs.values())
    project.cli("backfill", "all")
    project.cli("backfill", "experiments")

    assert project.sql("SELECT trace_id, output, status FROM spans ORDER BY start_ns") == [
        (runs[0].trace_id, None, "ERROR"),
        *((run.trace_id, run.trace_id, "OK") for run in runs[1:]),
    ]
    assert project.sql("SELECT DISTINCT name FROM annotations") == [("own",)]
    assert [add_traces("again", where).added for where in ("true", "project = 'spanjudge-experiments'")] == [0, 6]
    assert not isinstance(trace.get_tracer_provider(), TracerProvider)


def test_the_tasks_own_spans_join_its_trace(dataset, project):
    provider = TracerProvider(resource=Resource({"openinference.project.name": "production"}))
    tracer = provider.get_tracer("app")

    def task(n):
        trace.get_current_span().set_attribute("user.id", "tester")
        with tracer.start_as_current_span("lookup"):
            return n

    with tracer.start_as_current_span("unrelated"):
        experiment = run_experiment(dataset, task, tracer_provider=provider, concurrency=3)

    assert project.sql("SELECT trace_id, project, name, span_count, user_id FROM traces ORDER BY output") == [
        (run.trace_id, "spanjudge-experiments", "task", 2, "tester") for run in experiment.runs.values()
    ]


def test_a_comparison_pairs_examples_and_lists_the_flips(dataset):
    before = run_experiment(dataset, lambda n: -1 if n < 3 else n * 2, [exact_match()], repetitions=2)
    after = run_experiment(dataset, lambda n: -1 if n == 4 else n * 2 + 0 // (n - 5), [exact_match()])
    comparison = compare_experiments(before.id, after)
    change = comparison["exact_match"]

    assert (change.n, change.unpaired, change.before, change.after) == (6, 0, 0.5, 4 / 6)
    assert change.low < 0 < change.difference == pytest.approx(1 / 6)
    assert change.high > 1 / 6
    assert {flip.example_id: flip.improved for flip in change.flipped} == {f"e{n}": n < 3 for n in (0, 1, 2, 4, 5)}
    assert "exact_match worse: e4" in str(comparison)


def test_an_experiment_stands_for_its_id(dataset):
    first = run_experiment(dataset, lambda n: 1 / n)
    assert run_experiment(dataset, lambda n: n, resume=first).id == get_experiment(first).id == first.id
