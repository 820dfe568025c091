from functools import partial

import numpy as np
import pytest

from spanjudge.alerts.rules import AlertState, check_baseline, check_threshold
from spanjudge.analysis.statistics import Sums

HOUR = 12  # buckets of five minutes
RULES = {
    "threshold 5%": partial(check_threshold, threshold=0.05, direction="minimize"),
    "baseline": partial(check_baseline, direction="minimize"),
}
OVER_A_TENTH = partial(check_threshold, threshold=0.1, direction="minimize")
each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def failures(rng, *phases, per_hour=200):
    """Make buckets for phases of (hours, failure rate)."""
    rates = np.concatenate([np.full(hours * HOUR, rate) for hours, rate in phases])
    counts = rng.poisson(per_hour / HOUR, rates.size)
    return list(map(Sums.of_counts, rng.binomial(counts, rates).tolist(), counts.tolist()))


def changes(rule, buckets, *, history_hours=6):
    """Look after every bucket, and return the hours at which the alert fired, cleared, fired and so on."""
    state, hours, history = AlertState(), [], {}
    for start, sums in enumerate(buckets):
        history[start] = sums
        history.pop(start - history_hours * HOUR, None)
        previous, state = state, rule(state, history)
        if state.firing != previous.firing:
            hours.append((start + 1) / HOUR)
    return hours


@each_rule
def test_a_steady_rate_raises_at_most_one_false_alarm_in_a_month(rng, rule):
    assert len(changes(rule, failures(rng, (720, 0.05)), history_hours=4)[::2]) <= 1


@each_rule
def test_a_jump_fires_once_within_three_hours_and_clears_once_after_recovery(rng, rule):
    for _ in range(5):
        fired, cleared = changes(rule, failures(rng, (6, 0.05), (5, 0.15), (8, 0.05)))
        assert 6 < fired <= 9
        assert cleared > 11


def test_a_jump_to_a_little_over_the_threshold_fires_later(rng):
    fired, cleared = changes(OVER_A_TENTH, failures(rng, (2, 0.05), (12, 0.15), (3, 0.05)), history_hours=12)
    assert 2 < fired < 14 < cleared


def test_an_incident_longer_than_the_history_does_not_become_the_baseline(rng):
    _, cleared = changes(RULES["baseline"], failures(rng, (6, 0.05), (24, 0.15), (6, 0.05)))
    assert cleared > 30


def test_a_slight_excess_at_high_volume_does_not_flap(rng):
    assert len(changes(OVER_A_TENTH, failures(rng, (24, 0.105), per_hour=20_000))) == 1


def test_a_slight_drift_at_high_volume_is_no_incident(rng):
    assert changes(RULES["baseline"], failures(rng, (3, 0.05), (3, 0.055), per_hour=200_000)) == []


@pytest.mark.parametrize(
    ("scores", "threshold", "direction"),
    [
        ([1] * 30, 0.1, "minimize"),
        ([0] * 30, 0.9, "maximize"),
        ([0] * 29 + [1], 0, "minimize"),
        ([0.2] * 30, 0.8, "maximize"),
        ([0.1, 0.3] * 15, 0.8, "maximize"),
        ([1] * 30, 4, "maximize"),
        ([900] * 30, 100, "minimize"),
    ],
)
def test_a_blatant_bucket_fires_at_once_and_stays_firing(scores, threshold, direction):
    check = partial(check_threshold, buckets={0: Sums.of(scores)}, threshold=threshold, direction=direction)
    state = check(AlertState())
    assert (state.firing, state.n, state.expected) == (True, 30, threshold)
    assert check(state) == state


def test_a_second_incident_fires_again():
    bad, good = Sums.of_counts(30, 30), Sums.of_counts(0, 50)
    assert changes(OVER_A_TENTH, [bad, good, good, bad]) == [1 / HOUR, 2 / HOUR, 4 / HOUR]


def test_an_incident_that_is_already_over_does_not_fire():
    assert not OVER_A_TENTH(AlertState(), {0: Sums.of_counts(100, 100), 1: Sums.of_counts(0, 100)}).firing


@each_rule
def test_silence_changes_nothing(rule):
    for state in AlertState(), AlertState(firing=True):
        assert rule(state, {}) == rule(state, {0: Sums()}) == state


@each_rule
def test_one_bad_trace_with_many_scores_does_not_fire(rng, rule):
    assert changes(rule, [*failures(rng, (2, 0.03)), Sums.of([1] * 50, clusters=[0] * 50)]) == []


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("against", ["threshold", "baseline"])
def test_graded_weighted_scores_fire_and_clear_once(rng, scale, against):
    rule = partial(check_threshold, threshold=0.75 * scale) if against == "threshold" else check_baseline
    buckets = [
        Sums.of(scale * rng.beta(5 * mean, 5 * (1 - mean), 16), weights=rng.choice([2, 10]))
        for mean in np.repeat([0.8, 0.65, 0.8], 6 * HOUR)
    ]
    fired, cleared = changes(partial(rule, direction="maximize"), buckets)
    assert 6 < fired < 9
    assert cleared > 12
