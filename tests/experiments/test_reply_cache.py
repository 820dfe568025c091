"""Suites and experiments pay once for a judge's reply."""

import pytest

from spanjudge import CoherenceEvaluator, add_traces, create_dataset, get_dataset, run_eval_suite, run_experiment
from tests.judge_server import verdict
from tests.scheduler.configs import answers, own_judge
from tests.storage.test_retention import expire

CASES = [{"input": "Why?"}, {"input": "How?"}]


@pytest.mark.parametrize("evaluator", ["use: coherence", "python: 'checks:check', timeout: 60s"])
def test_a_second_run_of_a_suite_asks_the_judge_only_about_what_changed(project, judge, evaluator):
    own_judge(project, judge, "def check(input, output): return coherent.evaluate(input=input, output=output)")

    def run(second_input):
        project.configure(f"""
            judges: {{default: {{model: test, base_url: "{judge.url}"}}}}
            evaluators: {{e: {{{evaluator}}}}}
            suites:
              s: {{cases: [{{input: a}}, {{input: {second_input}}}], target: "string:capwords", evaluators: [e]}}
        """)
        assert project.cli("test", "--json").json[0]["passed"] == 2
        return judge.calls

    assert [run("b"), run("c")] == [2, 3]


def test_repetitions_are_judged_independently_and_a_tasks_own_calls_are_never_cached(project, judge):
    coherent = CoherenceEvaluator(judge.judge())
    judge.script(verdict("coherent"), verdict("incoherent"), verdict("coherent"))

    def scores(task, evaluators):
        experiment = run_experiment(CASES[:1], task, evaluators, repetitions=3, print_summary=False)
        return [result.score for run in experiment.runs.values() for result in run.results.values()]

    first = scores(lambda input: "So.", [coherent])
    assert (sorted(first), judge.calls) == ([0, 1, 1], 3)
    assert (scores(lambda input: "So.", [coherent]), judge.calls) == (first, 3)

    scores(lambda input: coherent.evaluate(input=input, output="So.").label, [])
    assert judge.calls == 6


def test_what_stores_nothing_caches_nothing(project, judge):
    coherent = CoherenceEvaluator(judge.judge())

    run_eval_suite("s", CASES, str, [coherent])
    run_experiment(CASES, str, [coherent], dry_run=True, print_summary=False)

    assert (judge.calls, list(project.path.iterdir())) == (3, [])


def test_a_reply_about_an_example_is_erased_with_the_trace_that_it_came_from(project, judge):
    project.send(*answers(1))
    add_traces("d", "true")
    judge.respond = verdict("coherent", "It quotes a secret.")
    run_eval_suite("s", get_dataset("d"), lambda input: "So.", [CoherenceEvaluator(judge.judge())])

    def is_on_disk():
        return any(b"a secret" in file.read_bytes() for file in project.path.glob(".spanjudge/replies.db*"))

    assert is_on_disk()
    project.cli("delete", "--where", f"trace_id = '{1:032x}'", "--yes")
    assert not is_on_disk()


def test_an_experiments_cached_reply_expires_with_the_spans(project, judge):
    judge.respond = verdict("coherent", "It quotes a secret.")
    run_experiment(create_dataset("d", [{"input": "Why?"}]), lambda input: "So.", [CoherenceEvaluator(judge.judge())])

    def is_cached(after_days):
        expire(project, after_days=after_days, spans="7d")
        return any(b"a secret" in file.read_bytes() for file in project.path.glob(".spanjudge/replies.db*"))

    assert is_cached(after_days=6)
    assert not is_cached(after_days=2)
