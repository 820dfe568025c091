"""Choose the sample rate that makes a daily cap last the whole UTC day. The hard stop at the cap is not here."""

import math
from dataclasses import dataclass

DAY_S = 86_400
# The share of the cap that may be spent ahead of an even pace before the configured rate is touched.
HEAD_START = 0.3
# The budget is planned to last this long past midnight, so that chance does not empty it just before.
MARGIN_S = 1_800
MEMORY_S, BACKLOG_MEMORY_S = 3_600, 6 * 3_600
HYSTERESIS = 1.2
# The share of the cap that new work still gets while a backlog is paid off.
NEW_WORK_SHARE = 0.25
# Every change of rate is stored, so there are few to choose from.
LADDER = (1.0, *(step / 10**digits for digits in range(2, 8) for step in (70, 50, 30, 20, 15, 10)))


@dataclass(frozen=True, slots=True)
class Pace:
    """What pacing remembers, also across midnight. Start with `Pace()`; `Pace(**asdict(pace))` restores it."""

    limit: float = 1.0  # the share of the configured sample rate to use
    demand_per_s: float = 0.0


def next_pace(pace: Pace, *, day_s: float, cap: float, spent: float, demand: float, interval_s: float) -> Pace:
    """Take in the last `interval_s` seconds and set the limit for the next. Call it about once a minute.

    `day_s` is seconds since midnight. `cap`, `spent` (today's, with queued work) and `demand` (what the configured
    rate would have cost in the interval) share one unit, dollars or calls.
    """
    horizon_s = DAY_S - day_s + MARGIN_S
    left = cap - spent
    # Late in the day there is less time to make up for a slow reaction. A backlog takes days, and leaves so small a
    # sample that an hour of it says little about demand.
    memory_s = min(MEMORY_S, horizon_s / 4) if left > 0 else BACKLOG_MEMORY_S
    demand_per_s = _smooth(pace.demand_per_s, demand, interval_s, memory_s=memory_s)
    if left <= 0:
        # What is sampled from here on is paid for tomorrow, with the backlog, and so is all of tomorrow's work.
        spare_per_s = max(cap + left, NEW_WORK_SHARE * cap) / (horizon_s + DAY_S)
        affordable = spare_per_s / demand_per_s if cap and demand_per_s else math.inf
        return Pace(_step(pace.limit, affordable=affordable), demand_per_s)
    ahead = 1 - (left / cap) / (horizon_s / (DAY_S + MARGIN_S))
    affordable = left / horizon_s / demand_per_s if demand_per_s else math.inf
    # Demand a little over budget may be just the day's peak, so spending that is on pace gets its head start back.
    may_resume = ahead <= HEAD_START / 10 and affordable >= 1 / 2
    if may_resume or (pace.limit == 1 and ahead <= HEAD_START):
        return Pace(1.0, demand_per_s)
    return Pace(_step(pace.limit, affordable=affordable), demand_per_s)


def _smooth(demand_per_s: float, demand: float, interval_s: float, *, memory_s: float) -> float:
    if interval_s <= 0:
        return demand_per_s + demand / memory_s
    return demand_per_s - math.expm1(-interval_s / memory_s) * (demand / interval_s - demand_per_s)


def _step(rate: float, *, affordable: float) -> float:
    """Stay at `rate` unless it is clearly too high, or a higher rung is affordable with room to spare."""
    if rate > affordable * HYSTERESIS:
        return _rung_under(affordable)
    return max(rate, _rung_under(affordable / HYSTERESIS))


def _rung_under(rate: float) -> float:
    return next((rung for rung in LADDER if rung <= rate), LADDER[-1])
