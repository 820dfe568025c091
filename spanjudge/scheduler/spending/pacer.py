"""Lowers live evaluators' sample rates so that each daily cap lasts the whole day, from the demand that it observes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from spanjudge.scheduler.live import LiveEvaluator
from spanjudge.scheduler.monitor_evaluator import Cap
from spanjudge.scheduler.spending.pacing import DAY_S, Pace, next_pace
from spanjudge.scheduler.state import State
from spanjudge.scheduler.state.queue import MAX_DUE_JOBS
from spanjudge.scheduler.state.values import StoredValue

PACE_EVERY_S = 60
COST_MEMORY_UNITS = 1_000
MAX_BACKLOG_DAYS = 3  # of a cap; a backlog that would cost more is thinned to one day's

log = logging.getLogger(__name__)


@dataclass
class _Costs:
    """What an evaluator spent on the units that it settled lately, the free ones among them."""

    units: float = 0
    usd: float = 0
    calls: float = 0

    def of(self, units: float, cap: Cap) -> float:
        return units * (self.usd if cap.unit == "usd" else self.calls) / self.units if self.units else 0


class _Meter:
    """One evaluator's arrivals, queue and costs, as of the last reading."""

    def __init__(self, live: LiveEvaluator) -> None:
        self.live = live
        self._stored = StoredValue(live.state.database, "costs", _Costs)
        self.costs = self._stored.get(live.evaluator.queue_id) or _Costs()
        self.arrived, self.queued = 0, live.backlog()
        self._totals = self._read_totals()
        self._kept = 0  # jobs that the last thinning left, and that are still queued

    @property
    def spends(self) -> bool:
        """A user's function is under the caps in case it calls a judge, which most never do."""
        return bool(self.live.evaluator.judge or self.costs.calls)

    def read(self) -> None:
        live, before, costs = self.live, self._totals, self.costs
        self._totals, queued = self._read_totals(), live.backlog()
        settled, reopened, usd, calls = (now - then for now, then in zip(self._totals, before, strict=True))
        unpriced = 0 if costs.units else self.arrived  # these have yet to count as demand
        # Reopened units would come at any rate, so they say nothing of what a higher one would cost.
        self.arrived, self.queued = unpriced + max(int(settled - reopened) + queued - self.queued, 0), queued
        self._kept = min(self._kept, queued)
        if settled or calls:
            kept = COST_MEMORY_UNITS / max(costs.units, COST_MEMORY_UNITS)
            self.costs = _Costs(costs.units * kept + settled, costs.usd * kept + usd, costs.calls * kept + calls)
            self._stored.set(self.costs, live.evaluator.queue_id)

    async def shed(self, share: float) -> None:
        """Sessions that began earlier keep their rate, so thinning one backlog again would only starve the rest."""
        live = self.live
        if self.queued >= min(2 * self._kept, MAX_DUE_JOBS) and await live.shed(share):
            self._kept = self.queued = live.backlog()  # what was queued again is no new demand

    def _read_totals(self) -> tuple[float, float, float, float]:
        budget = self.live.pipeline.budget
        return self.live.settled, self.live.reopened, budget.usd, budget.calls


class Pacer:
    """Make it before the live evaluators take their first turn: it restores their shares."""

    def __init__(self, state: State, evaluators: Sequence[LiveEvaluator]) -> None:
        self._state = state
        self._stored = StoredValue(state.database, "pace", Pace)
        self._stored_at = StoredValue(state.database, "paced_at", float)
        self._meters = [_Meter(live) for live in evaluators if live.evaluator.caps]
        # A cap's name holds its limit, so a changed budget starts afresh.
        caps = {cap for live in evaluators for cap in live.evaluator.caps}
        self._paces = {cap: self._stored.get(str(cap)) or Pace() for cap in caps}
        self._at_s: float = self._stored_at.get() or state.folder.inbox.clock()
        self._set_shares()

    async def step(self) -> None:
        """Take in what happened since the last step. Call it about once a minute."""
        if not self._paces:
            return
        now = self._state.folder.inbox.clock()
        for meter in self._meters:
            meter.read()
        for cap, pace in self._paces.items():
            meters = [meter for meter in self._meters if meter.spends and cap in meter.live.evaluator.caps]
            backlog = sum(meter.costs.of(meter.queued, cap) for meter in meters)
            if 0 < cap.limit < backlog / MAX_BACKLOG_DAYS:
                for meter in meters:
                    await meter.shed(cap.limit / backlog)
            self._paces[cap] = next_pace(
                pace,
                day_s=now % DAY_S,
                cap=cap.limit,
                spent=self._state.spend.against(cap) + sum(meter.costs.of(meter.queued, cap) for meter in meters),
                # By this cap's share and not the evaluator's: what a tighter cap holds back is no demand on this one.
                demand=sum(meter.costs.of(meter.arrived, cap) for meter in meters) / pace.limit,
                interval_s=now - self._at_s,
            )
            self._stored.set(self._paces[cap], str(cap))
        self._at_s = now
        self._stored_at.set(now)
        self._set_shares()

    def _set_shares(self) -> None:
        for live in (meter.live for meter in self._meters if meter.spends):
            evaluator = live.evaluator
            cap = min(evaluator.caps, key=lambda cap: self._paces[cap].limit)
            if (share := self._paces[cap].limit) != live.share:
                live.share = share
                log.info(
                    "%s/%s samples %.3g to keep within %s",
                    evaluator.monitor,
                    evaluator.name,
                    evaluator.spec.sample * share,
                    cap,
                )
