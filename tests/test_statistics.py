from dataclasses import astuple

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from spanjudge.analysis.statistics import (
    CannotCorrect,
    Confusion,
    Estimate,
    Sums,
    corrected_rate,
    paired_difference,
    weighted_mean,
)
from spanjudge.analysis.tallies import SCORE_SUMS

RUNS = 2000
# Sampling plans: the rate in each half of the traffic.
PLANS = {
    "everything": (1, 1),
    "a tenth": (0.1, 0.1),
    "rate lowered midway": (1, 0.1),
    "half backfilled at 50% over 10% live": (0.5, 0.1),
}


def proportion(successes, n):
    return weighted_mean(Sums.of_counts(successes, n))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_covers(truth, estimates):
    coverage = np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])
    print(f"coverage {coverage:.1%}")
    assert 0.93 <= coverage <= 0.97


def sample(rng, plan, traces=3000):
    """Return the half and the weight of each sampled trace."""
    half = np.repeat([0, 1], rng.binomial(traces // 2, plan))
    return half, 1 / np.array(plan)[half]


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
@pytest.mark.parametrize("rates", [(0.05, 0.05), (0.05, 0.15), (0.15, 0.05)], ids=str)
def test_a_failure_rate_is_covered(rng, plan, rates):
    def run():
        half, weights = sample(rng, plan)
        return weighted_mean(Sums.of(rng.random(half.size) < np.array(rates)[half], weights=weights))

    assert_covers(np.mean(rates), [run() for _ in range(RUNS)])


@pytest.mark.parametrize(
    ("truth", "draw"),
    [
        pytest.param(0.1, lambda rng, quality: rng.random(quality.size) < quality, id="0/1"),
        pytest.param(0.3, lambda rng, quality: (quality + rng.random(quality.size)) / 2, id="bounded"),
        pytest.param(10, lambda rng, quality: rng.normal(100 * quality, 10), id="unbounded"),
    ],
)
def test_scores_that_are_alike_within_a_trace_are_covered(rng, truth, draw):
    def run():
        _, weights = sample(rng, (0.5, 0.1), traces=3000)
        trace = np.repeat(np.arange(weights.size), rng.integers(1, 8, weights.size))
        quality = rng.beta(0.3, 2.7, weights.size)[trace]
        return weighted_mean(Sums.of(draw(rng, quality), weights=weights[trace], clusters=trace))

    assert_covers(truth, [run() for _ in range(RUNS)])


def test_the_query_of_reports_gives_the_same_sums_as_arrays(rng):
    score, weight, cluster = rng.random(50), rng.choice([2.0, 10.0], 50), rng.integers(0, 9, 50)
    with duckdb.connect() as db:
        db.register("own", pa.table({"group": [0] * 50, "score": score, "weight": weight, "sample_hash": cluster}))
        assert astuple(Sums(*db.sql(SCORE_SUMS).fetchall()[0][1:])) == pytest.approx(
            astuple(Sums.of(score, weights=weight, clusters=cluster))
        )


def test_sums_add_up():
    assert Sums.of([0, 1]) + Sums() + Sums.of([3]) == Sums.of([0, 1, 3])
    assert Sums.of_counts(1, 3) == Sums.of([0, 1, 0])


@pytest.mark.parametrize(("successes", "n"), [(0, 30), (30, 30), (1, 1), (1, 2), (5, 100)])
def test_a_proportion_has_wilsons_interval(successes, n):
    wilson = stats.binomtest(successes, n).proportion_ci(method="wilson")
    assert astuple(proportion(successes, n)) == pytest.approx((n, successes / n, *wilson))


def test_unbounded_scores_have_students_interval():
    scores = [3, 5, 4, 9, 1]
    student = stats.ttest_1samp(scores, 0).confidence_interval()
    assert astuple(weighted_mean(Sums.of(scores))) == pytest.approx((5, 4.4, *student))


def test_one_trace_gives_no_certainty_however_many_scores_it_has():
    assert weighted_mean(Sums.of([1] * 500, clusters=["a"] * 500)).low < 0.25
    assert weighted_mean(Sums.of([0.5])).high > 0.9
    assert weighted_mean(Sums.of([7])) == Estimate(1, 7, None, None)


def test_rounding_is_not_mistaken_for_spread():
    assert weighted_mean(Sums.of([0.7] * 9, weights=1 / 0.3)).low < 0.5


def test_no_scores_give_no_estimate():
    assert weighted_mean(Sums.of([])) is proportion(0, 0) is paired_difference([], []) is None


def test_a_paired_difference_of_passes_is_covered(rng):
    def run():
        before, flip = rng.random(100) < 0.8, rng.random(100) < 0.15
        return paired_difference(before, before ^ flip)

    assert_covers(0.15 * (0.2 - 0.8), [run() for _ in range(RUNS)])


@pytest.mark.parametrize("scale", [1, 10])
def test_a_paired_difference_of_graded_scores_is_the_paired_t_interval(rng, scale):
    before, after = scale * rng.random((2, 20))
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert astuple(paired_difference(before, after))[2:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize("scores", [[0, 1, 1], [0.2, 0.9, 0.5]])
def test_no_flips_leave_a_doubt_that_shrinks_with_more_cases(scores):
    few, many = paired_difference(scores * 10, scores * 10), paired_difference(scores * 100, scores * 100)
    assert few.low < many.low < many.mean == 0 < many.high < few.high < 0.1


def test_unequal_runs_cannot_be_paired():
    with pytest.raises(ValueError, match="cannot pair 1 scores with 2"):
        paired_difference([1], [1, 0])


def test_agreement_over_any_labels():
    confusion = Confusion.of("aaaabbbc", "aaabbbaa")
    assert confusion.labels == ["a", "b", "c"]
    assert confusion.accuracy == proportion(5, 8)
    assert (confusion.precision("a"), confusion.recall("a")) == (3 / 5, 3 / 4)
    assert (confusion.precision("c"), confusion.recall("c")) == (None, 0)
    assert confusion.kappa == pytest.approx((5 / 8 - 29 / 64) / (1 - 29 / 64))
    assert Confusion.of("aa", "aa").kappa is None


# A true rate of 5%, seen by a judge with 80% sensitivity and 95% specificity.
CELLS = {("bad", "bad"): 80, ("bad", "ok"): 20, ("ok", "bad"): 95, ("ok", "ok"): 1805}


def test_a_reported_rate_is_corrected_for_the_judges_errors():
    assert corrected_rate(proportion(875, 10_000), Confusion(CELLS), "bad").mean == pytest.approx(0.05)


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_the_corrected_rate_is_covered(rng, plan):
    def run():
        _, weights = sample(rng, plan, traces=6000)
        cell = rng.permutation(np.repeat(range(4), rng.multinomial(weights.size, np.array([*CELLS.values()]) / 2000)))
        confusion = Confusion(dict(zip(CELLS, np.bincount(cell[:300], minlength=4).tolist(), strict=True)))
        return corrected_rate(weighted_mean(Sums.of(cell % 2 == 0, weights=weights)), confusion, "bad")

    assert_covers(0.05, [run() for _ in range(2 * RUNS)])


@pytest.mark.parametrize(
    ("counts", "reason"),
    [((1, 0, 1, 10), "at least 30"), ((1, 1, 1, 50), "2 of the 53"), ((80, 20, 5, 95), "not a random sample")],
)
def test_labels_that_cannot_support_a_correction_are_declined(counts, reason):
    with pytest.raises(CannotCorrect, match=reason):
        corrected_rate(proportion(875, 10_000), Confusion(dict(zip(CELLS, counts, strict=True))), "bad")
