from dataclasses import dataclass

import numpy as np
import pytest

from spanjudge.scheduler.spending.pacing import Pace, next_pace

CAP = 10_000
MINUTE = np.arange(1440)
STEADY = np.ones(1440)
SHAPES = {
    "steady": STEADY,
    "tenfold for an hour": np.where(MINUTE // 60 == 12, 10, 1),
    "tenfold from noon on": np.where(MINUTE >= 720, 10, 1),
    **{f"daily peak at {hour}": 1 + 0.8 * np.cos((MINUTE / 60 - hour) * np.pi / 12) for hour in (0, 6, 12, 18)},
}


@dataclass
class Day:
    demand: np.ndarray
    calls: np.ndarray
    rates: np.ndarray
    pace: Pace

    @property
    def changes(self):
        return np.count_nonzero(np.diff(self.rates))

    @property
    def hourly_calls(self):
        return self.calls.reshape(24, 60).sum(axis=1)


def live(caps_per_day, *, pace=None, seed=0):
    """Run a day minute by minute, with no hard stop."""
    rng, pace = np.random.default_rng(seed), pace or Pace()
    demand, calls, rates, spent = rng.poisson(caps_per_day * CAP / 1440), [], [], 0
    for minute, wanted in enumerate(demand.tolist(), start=1):
        rates.append(pace.limit)
        calls.append(rng.binomial(wanted, rates[-1]))
        spent += calls[-1]
        pace = next_pace(pace, day_s=minute * 60, cap=CAP, spent=spent, demand=wanted, interval_s=60)
    return Day(demand, np.array(calls), np.array(rates), pace)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("base", [0.3, 0.6, 0.8, 1, 3, 30])
def test_the_cap_lasts_the_day_and_is_mostly_used(shape, base):
    first = live(base * shape)
    for day in first, live(base * shape, pace=first.pace, seed=1):
        assert 0.8 * min(CAP, day.demand.sum()) <= day.calls.sum() <= CAP
        assert day.hourly_calls.min() > 0
        assert day.changes <= 30


def test_a_budget_that_suffices_leaves_the_rate_alone():
    assert set(live(0.9 * STEADY).rates) == {1}


@pytest.mark.parametrize("base", [0, 0.5])
@pytest.mark.parametrize("minute", [0, 180, 720, 1430])
def test_a_burst_costing_a_fifth_of_the_cap_leaves_the_rate_alone(base, minute):
    assert set(live(base + 0.2 * 1440 * (minute == MINUTE)).rates) == {1}


def test_the_configured_rate_returns_after_a_spike():
    day = live(SHAPES["tenfold for an hour"] * (MINUTE < 780))
    assert day.rates.min() < day.rates[-1] == day.rates.max() == 1


def test_hourly_batches_far_above_the_cap_are_spread_over_the_day():
    day = live(3 * 60 * (MINUTE % 60 == 0))
    assert day.hourly_calls[:23].sum() < 0.99 * CAP  # only the last batch may meet the hard stop
    assert day.hourly_calls.min() > 0


@pytest.mark.parametrize("spent", [CAP - 1e-9, CAP, 2 * CAP])
@pytest.mark.parametrize("interval_s", [0, 60])
def test_the_rate_is_never_zero(spent, interval_s):
    pace = next_pace(Pace(), day_s=0, cap=CAP, spent=spent, demand=1e12, interval_s=interval_s)
    assert pace.limit > 0
