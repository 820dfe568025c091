import asyncio
import sys
import threading
from xml.etree import ElementTree

import pytest
import uvloop

from spanjudge import (
    ConsoleReporter,
    CorrectnessEvaluator,
    JUnitReporter,
    StoreReporter,
    UsageError,
    async_run_eval_suite,
    contains,
    create_evaluator,
    exact_match,
    get_experiment,
    run_eval_suite,
)
from tests.judge_server import error

CASES = [{"id": f"c{n}", "input": n, "expected": n} for n in range(10)]


def wrong_below(limit):
    return lambda n: n if n >= limit else -1


def run(target, *, cases=CASES, metrics=None, **options):
    return run_eval_suite(name="numbers", cases=cases, target=target, metrics=metrics or [exact_match()], **options)


def test_counts_are_of_outcomes_and_a_failed_target_is_invalid():
    def target(n):
        return sys.exit(0) if n == 0 else 1 // (n - 1) + n

    result = run(target, metrics=[exact_match(), contains()])

    assert (result.passed, result.failed, result.invalid) == (14, 2, 4)
    assert [case.target_error[:10] for case in result.results[:2]] == ["SystemExit", "ZeroDivisi"]
    assert "the target failed" in result.results[1].metrics[0].outcome.reason


def test_results_keep_case_order_when_the_last_finishes_first():
    turns = [asyncio.Event() for _ in CASES]

    async def target(n):
        if n < 9:
            await turns[n + 1].wait()
        turns[n].set()
        return n

    assert [case.output for case in run(target, concurrency=10).results] == list(range(10))


@pytest.mark.parametrize("concurrency", [1, 5])
def test_blocking_targets_run_exactly_so_many_at_once(concurrency):
    together, threads = threading.Barrier(concurrency, timeout=30), set()

    def target(n):
        together.wait()
        threads.add(threading.get_ident())
        return asyncio.run(asyncio.sleep(0, n))

    assert run(target, concurrency=concurrency).passed == 10
    assert len(threads) == concurrency


@pytest.mark.parametrize("wrap", [lambda target: target, lambda target: lambda n: target(n)], ids=["async", "lambda"])
def test_async_targets_keep_to_the_concurrency(wrap):
    active, peaks = set(), []

    async def target(n):
        active.add(n)
        peaks.append(len(active))
        await asyncio.sleep(0.001)
        active.remove(n)
        return n

    assert run(wrap(target), concurrency=3).passed == 10
    assert max(peaks) <= 3


@pytest.mark.parametrize("loop", [asyncio, uvloop])
def test_both_twins_work_inside_a_running_loop(loop):
    async def notebook():
        return run(int).passed, run(int).passed, (await async_run_eval_suite("n", CASES, int, [contains()])).passed

    assert loop.run(notebook()) == (10, 10, 10)


def test_reporters_get_each_outcome_and_their_failures_are_kept():
    seen = []

    class Broken:
        async def report(self, event):
            raise ConnectionError(event.case.id)

    def collect(suite_name, case, metric, outcome):
        seen.append((suite_name, case.id, metric.name, outcome.status))

    result = run(wrong_below(1), cases=CASES[:2], reporters=[Broken(), collect])

    assert seen == [("numbers", "c0", "exact_match", "failed"), ("numbers", "c1", "exact_match", "passed")]
    assert [str(error) for error in result.results[1].metrics[0].reporter_errors] == ["c1"]
    with pytest.raises(ConnectionError):
        run(int, reporters=[Broken()], fail_on_reporter_error=True)


@pytest.mark.parametrize(
    ("target", "gates", "verdict"),
    [
        (int, None, "passed"),
        (wrong_below(1), None, "failed"),
        (wrong_below(2), {"min_pass_rate": 0.8}, "passed"),
        (wrong_below(3), {"min_pass_rate": 0.8}, "failed"),
        (wrong_below(3), {"min_score": {"exact_match": 0.7}}, "passed"),
        (wrong_below(4), {"min_score": {"exact_match": 0.7}}, "failed"),
        (lambda n: n * n // n, None, "inconclusive"),
        (lambda n: n * n // n, {"max_invalid": 0.1}, "passed"),
        (lambda n: 1 // n, None, "failed"),
        (lambda n: 1 // n, {"min_pass_rate": 0.9}, "inconclusive"),
        (lambda n: 1 // 0, {"max_invalid": 0.99, "min_pass_rate": 0}, "inconclusive"),
    ],
)
def test_gates_decide_the_verdict_and_junit_agrees(target, gates, verdict, tmp_path):
    result = run(target, gates=gates, reporters=[JUnitReporter(tmp_path / "junit.xml")])
    report = ElementTree.parse(tmp_path / "junit.xml").getroot()

    assert result.verdict == verdict
    assert (report.get("failures") != "0") == (verdict == "failed")
    assert (report.get("failures") == report.get("errors") == "0") == (verdict == "passed")


def test_an_outage_or_an_empty_suite_is_never_green(judge):
    judge.respond = error(401, "wrong key")
    outage = run(int, metrics=[exact_match(), CorrectnessEvaluator(judge.judge())], gates={"max_invalid": 0.6})

    assert (outage.verdict, outage.failed, outage.invalid) == ("inconclusive", 0, 10)
    assert run(int, cases=[]).verdict == run_eval_suite("none", CASES, int, []).verdict == "inconclusive"
    with pytest.raises(AssertionError, match="wrong key"):
        outage.assert_passed()


def test_a_drop_is_measured_by_the_metrics_direction(tmp_path):
    def gated(limit, **gates):
        errors = create_evaluator(lambda output: output < 0, name="errors", direction="minimize")
        reporters = [StoreReporter(tmp_path)]
        return run(wrong_below(limit), metrics=[errors], gates={"max_drop": 0.1, **gates}, reporters=reporters)

    first, *later = [gated(limit) for limit in (2, 4, 4, 3, 0)]

    assert [each.verdict for each in (first, *later)] == ["inconclusive", "failed", "failed", "passed", "passed"]
    assert "worse on c2, c3" in str(later[0])
    assert gated(3, baseline=first.experiment.id).verdict == "passed"
    assert get_experiment(first.experiment.id, store=tmp_path).summary() == first.experiment.summary()


def test_users_text_stays_text_on_the_console_and_in_xml(tmp_path, capsys):
    cases = [{"id": "<a>\x1b[31m\0", "input": "x", "expected": "y"}]
    run(lambda _: "]]>\ud83d", cases=cases, reporters=[ConsoleReporter(), JUnitReporter(tmp_path / "junit.xml")])

    assert "failed: exact_match on <a> [31m" in capsys.readouterr().out
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//testcase").get("name") == "<a> [31m "


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "concurrency"),
        ({"gates": {"min_score": {"exact": 1}}}, "did you mean 'exact_match'"),
        ({"gates": {"max_dorp": 1}}, "max_drop"),
        ({"metrics": [contains]}, r"contains\(\)"),
        ({"reporters": [ConsoleReporter]}, "a reporter is"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(options, message):
    with pytest.raises(UsageError, match=message):
        run(pytest.fail, **options)


def stream(_):
    yield "a secret"


async def async_stream(_):
    yield "a secret"


@pytest.mark.parametrize("target", [stream, async_stream])
def test_a_stream_that_nobody_read_is_not_an_output(target):
    result = run_eval_suite("suite", CASES[:1], target, [lambda output: "secret" not in str(output)])
    assert (result.invalid, "generator" in result.results[0].target_error) == (1, True)


def test_a_target_cannot_change_its_case():
    cases = [{"input": ["hi"], "expected": "hello"}]
    result = run_eval_suite("suite", cases, lambda messages: messages.append("hello") or "hello", [contains()])
    assert cases[0]["input"] == result.results[0].case.input == ["hi"]


def test_one_reporter_needs_no_list_and_no_named_parameter():
    seen = []
    run_eval_suite("suite", CASES[:1], str, [exact_match()], reporters=lambda *args: seen.extend(args))
    assert [each.outcome.status for each in seen] == ["passed"]


def test_a_metrics_result_has_its_name_under_both_spellings():
    (case,) = run_eval_suite("s", [{"input": "a", "expected": "a"}], str, [exact_match()]).results

    assert [(metric.name, metric.metric_name) for metric in case.metrics] == [("exact_match", "exact_match")]
