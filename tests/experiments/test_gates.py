"""Ways in which quality can fall, none of which may pass."""

import sqlite3
from contextlib import closing

import pytest

from spanjudge import (
    LLM,
    EvaluationError,
    HallucinationEvaluator,
    NotApplicable,
    StoreReporter,
    UsageError,
    compare_experiments,
    create_evaluator,
    exact_match,
    run_eval_suite,
    set_baseline,
)
from tests.judge_server import error


def cases(numbers):
    return [{"input": n, "expected": n} for n in numbers]


def wrong_below(limit):
    return lambda n: n if n >= limit else -1


def crashing_below(limit):
    return lambda n: n if n >= limit else 1 // 0


@pytest.fixture
def suite(project):
    def run(target=int, given=None, metrics=None, **gates):
        given, reporter = given or cases(range(50)), StoreReporter(project.store)
        gates = {"max_drop": 0.02} | gates
        result = run_eval_suite("numbers", given, target, metrics or [exact_match()], gates=gates, reporters=[reporter])
        assert not result.reporter_errors
        return result

    return run


def picky(error):
    def right(output, expected):
        if output < 0:
            raise error
        return output == expected

    return [right]


@pytest.mark.parametrize(
    ("change", "verdict", "reason"),
    [
        ({"given": cases([0, *range(-49, 0)])}, "inconclusive", "only 1 of its 50 cases"),
        ({"given": cases([*range(45), *range(-6, -1)])}, "inconclusive", "may be 0.1 worse"),
        ({"given": cases(range(40, 50))}, "inconclusive", "only 10 of its 50 cases"),
        ({"given": cases(range(-60, 50))}, "inconclusive", "only 50 of these 110"),
        (
            {"given": [{"input": n, "expected": -1} for n in range(50)], "target": wrong_below(50)},
            "inconclusive",
            "only 0 of its 50",
        ),
        ({"target": crashing_below(5), "max_invalid": 0.2}, "failed", "now 0.9"),
        ({"target": crashing_below(50)}, "failed", "now 0,"),
        ({"target": lambda n: n if n >= 5 else None, "max_invalid": 0.2}, "inconclusive", "may be 0.1 worse"),
        ({"target": wrong_below(50), "metrics": {"exact_match": lambda: True}}, "inconclusive", "metric has changed"),
        ({"target": wrong_below(50), "metrics": [exact_match(name="renamed")]}, "inconclusive", "in place of"),
        (
            {"target": wrong_below(50), "metrics": [exact_match().replace(direction="minimize")]},
            "inconclusive",
            "direction has changed",
        ),
        ({"target": wrong_below(5), "baseline": "numbers"}, "failed", "now 0.9"),
        ({"target": wrong_below(5), "baseline": "numbers", "max_drop": None, "min_pass_rate": 0}, "failed", "now 0.9"),
    ],
)
def test_a_run_that_may_be_worse_neither_passes_nor_becomes_the_baseline(suite, change, verdict, reason):
    first = suite()

    for _ in range(2):
        result = suite(**{"target": wrong_below(0)} | change)
        assert result.verdict == verdict
        assert any(reason in gate.detail for gate in result.gates)
    assert f"1 in {first.experiment.id} and now 1, on 50 cases" in str(suite())


@pytest.mark.parametrize("error", [NotApplicable("no answer"), KeyError("no answer")])
def test_a_metric_that_gives_up_on_bad_outputs_hides_no_drop(suite, error):
    suite(metrics=picky(error))

    assert suite(wrong_below(5), metrics=picky(error), max_invalid=0.2).verdict == "inconclusive"


@pytest.mark.parametrize("gate", [{"min_pass_rate": 0.95}, {"min_score": {"right": 0.95}}])
@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        (crashing_below(2), "passed"),
        (crashing_below(5), "failed"),
        (lambda n: n if n >= 5 else None, "failed"),
        (wrong_below(5), "inconclusive"),
    ],
)
def test_cases_that_may_go_unjudged_still_count_against_a_minimum(gate, target, verdict):
    gates = gate | {"max_invalid": 0.2}

    assert run_eval_suite("s", cases(range(50)), target, picky(AssertionError()), gates=gates).verdict == verdict


def test_a_metric_that_is_lenient_while_its_judge_is_down_passes_nothing(judge):
    judge.respond = error(401, "Incorrect API key.")
    grounded = HallucinationEvaluator(judge.judge())

    def lenient(output):
        try:
            return grounded.evaluate(input="Q", reference="R", output=output).label == "factual"
        except EvaluationError:
            return True

    result = run_eval_suite("s", cases(range(2)), str, [lenient])

    assert (result.verdict, result.invalid) == ("inconclusive", 2)


def test_a_crash_counts_against_a_maximum():
    metric = create_evaluator(name="wrong", direction="minimize")(lambda output: output < 0)
    gates = {"max_score": {"wrong": 0.05}, "max_invalid": 0.2}

    result = run_eval_suite("s", cases(range(50)), crashing_below(5), [metric], gates=gates)

    assert result.verdict == "failed"
    assert "the mean is 0.1, counting 5 cases with no answer as 1" in str(result)


def test_small_drops_do_not_add_up_and_gains_are_kept(suite, project):
    verdicts = [suite(wrong_below(limit)).verdict for limit in (9, 10, 11, 3, 4, 5, 3, 3)]

    assert verdicts == ["inconclusive", "passed", "failed", "passed", "passed", "failed", "passed", "passed"]
    with closing(sqlite3.connect(".spanjudge/experiments.db")) as db:
        assert db.execute("SELECT sum(is_baseline) FROM experiments").fetchone() == (1,)


def test_cases_can_be_added_and_reworded_but_not_worn_away(suite):
    suite()
    grown = [*range(1, 50), *range(100, 110)]

    assert suite(given=cases(grown)).verdict == "passed"
    assert suite(lambda n: n % 100, cases(grown)).verdict == "failed"  # the new cases are guarded too
    assert [suite(given=cases(grown[cut:])).verdict for cut in (6, 12)] == ["passed", "inconclusive"]


def test_a_run_that_is_stored_twice_stays_the_baseline(suite, project):
    StoreReporter(project.store).finish(suite())

    assert suite(wrong_below(5)).verdict == "failed"


def test_a_drop_can_be_accepted(suite, project):
    suite()
    lower = suite(wrong_below(10))
    project.cli("experiment", "set-baseline", lower.experiment.id)

    assert (lower.verdict, suite(wrong_below(10)).verdict) == ("failed", "passed")
    with pytest.raises(UsageError, match="has no scores"):
        set_baseline(suite(crashing_below(50)).experiment)


def test_format_1_keeps_its_last_baseline_and_a_corrected_check_is_still_compared(suite, project):
    suite(max_drop=None)
    suite(wrong_below(10), max_drop=None, min_pass_rate=0.5)
    with closing(sqlite3.connect(".spanjudge/experiments.db")) as db:
        db.execute("UPDATE runs SET results = replace(results, ?, '8f112c76c3e1')", [exact_match().version])
        db.executescript("PRAGMA user_version = 0")

    assert [suite(wrong_below(limit)).verdict for limit in (12, 10)] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        ({"min_score": {"hallucination": 0.9}}, "lower is better .* use max_score"),
        ({"max_score": {"exact_match": 0.9}}, "higher is better .* use min_score"),
        ({"max_score": {"hallucination": 5}}, "scores end at 1"),
    ],
)
def test_a_bound_that_bad_results_would_meet_is_refused(gates, message):
    with pytest.raises(UsageError, match=message):
        run_eval_suite(
            "s", cases([1]), pytest.fail, [HallucinationEvaluator(LLM(model="m")), exact_match()], gates=gates
        )


def test_a_count_or_a_neutral_metric_takes_an_upper_bound():
    metrics = {"size": lambda output: output, "share": create_evaluator(lambda: 0.5, direction="neutral")}
    gates = {"max_score": {"size": 3, "share": 0.6}, "min_score": {"share": 0.4}}

    assert run_eval_suite("s", cases(range(5)), int, metrics, gates=gates).verdict == "passed"


@pytest.mark.parametrize(
    ("target", "verdict", "difference", "note"),
    [
        (int, "better", 12 / 28, None),
        (lambda n: n if n < 12 else 1 // 0, "worse", -4 / 28, "the task crashed on 0 examples before and 16 after"),
        (lambda n: n if n < 12 else None, "inconclusive", 1, "was skipped on 0 examples before and 16 after"),
        (crashing_below(1), "mixed", 11 / 28, "crashed on 0 examples before and 1 after"),
    ],
)
def test_a_comparison_takes_in_what_could_not_be_scored(suite, project, target, verdict, difference, note):
    before, after = (suite(each, cases(range(28))).experiment for each in (wrong_below(12), target))
    change = compare_experiments(before, after)["exact_match"]

    assert (change.verdict, change.difference) == (verdict, pytest.approx(difference))
    assert sum(flip.after == "error" and flip.improved is False for flip in change.flipped) == change.errors_after.task
    assert (note or verdict) in project.cli("experiment", "compare", before.id, after.id).out


def test_a_comparison_says_when_the_expected_values_differ(suite):
    given = [{"input": 1, "expected": 1}, {"input": 2, "expected": {"a", "b", "c"}}]
    before, after = suite(given=given), suite(given=[given[0] | {"expected": 2}, given[1]])

    comparison = compare_experiments(before.experiment.id, after.experiment)
    assert "the expected value differs between the two on 1 example" in str(comparison)
