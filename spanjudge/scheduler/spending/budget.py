"""Hard caps on what judges may spend: reserve before a call, settle after.

A reservation is written as spend at once. So it holds between processes, and a crash can only overstate the spend.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from spanjudge.errors import UsageError
from spanjudge.evaluators.judge.hooks import OverBudget
from spanjudge.scheduler.monitor_evaluator import Cap, MonitorEvaluator
from spanjudge.scheduler.spec import BudgetSpec
from spanjudge.scheduler.state import State

DEFAULT_USD_PER_DAY = 10
DEFAULT_CALLS_PER_DAY = 10_000
# Without `max_tokens` a reservation is a guess, so each call in flight keeps room for this many of the dearest so far.
HEADROOM = 16


def caps_for(monitor: str, own: BudgetSpec, overall: BudgetSpec, *, judge: str, priced: bool) -> tuple[Cap, ...]:
    """The caps on a monitor's use of a judge. No judge goes without one."""
    caps = []
    for spec, owner in ((overall, None), (own, monitor)):
        if spec.usd_per_day is not None:
            require_price(judge, priced=priced)
            caps.append(Cap("usd", spec.usd_per_day, monitor=owner))
        if spec.calls_per_day is not None:
            caps.append(Cap("calls", spec.calls_per_day, monitor=owner))
    default = (
        Cap("usd", DEFAULT_USD_PER_DAY, judge=judge) if priced else Cap("calls", DEFAULT_CALLS_PER_DAY, judge=judge)
    )
    return tuple(caps) or (default,)


def require_price(judge: str, *, priced: bool) -> None:
    if not priced:
        raise UsageError(
            f"a cap in USD needs a price, and none is known for the model of judge {judge!r}. Add "
            f"`price: {{input: 0.15, output: 0.60}}` (USD per million tokens) to judges.{judge}, or cap calls_per_day"
        )


@dataclass(frozen=True)
class Reservation:
    day: str
    usd: float
    margin_usd: float  # kept free beyond `usd`, in case the reply is long


@dataclass
class _InFlight:
    """The calls of all evaluators of one engine that count against one cap."""

    calls: int = 0
    margin_usd: float = 0
    settled: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class SharedBudget:
    """What the evaluators of one engine share: their calls in flight and, for `--max-usd`, the allowance."""

    allowance_usd: float | None
    spent_usd: float = 0
    in_flight: defaultdict[Cap, _InFlight] = field(default_factory=lambda: defaultdict(_InFlight))
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # the line for the allowance


class Budget:
    """The judge client's `Meter` for one evaluator."""

    def __init__(self, state: State, evaluator: MonitorEvaluator, shared_budget: SharedBudget) -> None:
        self._state, self._evaluator, self._shared = state, evaluator, shared_budget
        caps = evaluator.caps if shared_budget.allowance_usd is None else [Cap("usd", shared_budget.allowance_usd)]
        self._caps = {cap: shared_budget.in_flight[cap] for cap in caps}
        # Daily caps differ between evaluators, so an evaluator that waits for its own must not hold up the others.
        self._turn = asyncio.Lock() if shared_budget.allowance_usd is None else shared_budget.turn
        settings = evaluator.definition.judge.model_settings if evaluator.definition.judge else {}
        self._is_bounded = bool(settings.get("max_tokens") or settings.get("max_completion_tokens"))
        self._max_cost_usd = 0.0
        self.usd, self.calls = 0.0, 0  # settled through this object

    async def reserve(self, max_cost_usd: float | None) -> Reservation:
        async with self._turn:  # first come, first served, which keeps a backfill in its order
            while True:
                reservation = self._reservation(max_cost_usd or 0)
                with self._state.database.transaction():
                    full = next((cap for cap in self._caps if not self._has_room(cap, reservation)), None)
                    if full is None:
                        self._add(reservation.day, reservation.usd, 1)
                        break
                if not (others := self._caps[full]).calls:
                    raise OverBudget(self._refusal(full))
                # Most calls cost less than was kept for them, so there may be room once one settles.
                others.settled.clear()
                await others.settled.wait()
        for in_flight in self._caps.values():
            in_flight.calls += 1
            in_flight.margin_usd += reservation.margin_usd
        return reservation

    def settle(self, reservation: Reservation, cost_usd: float | None, *, billed: bool) -> None:
        usd = 0 if not billed else reservation.usd if cost_usd is None else cost_usd
        self.usd, self.calls, self._max_cost_usd = self.usd + usd, self.calls + billed, max(self._max_cost_usd, usd)
        for in_flight in self._caps.values():
            in_flight.calls -= 1
            in_flight.margin_usd -= reservation.margin_usd
            in_flight.settled.set()
        self._add(reservation.day, usd - reservation.usd, billed - 1)

    def _reservation(self, usd: float) -> Reservation:
        worst_usd = usd if self._is_bounded else max(usd, HEADROOM * (self._max_cost_usd or usd))
        return Reservation(self._state.spend.today(), usd, worst_usd - usd)

    def _has_room(self, cap: Cap, reservation: Reservation) -> bool:
        """A call that goes alone needs no margin. So the cap can be used up, and only that call can pass it."""
        spent = self._state.spend.against(cap) if self._shared.allowance_usd is None else self._shared.spent_usd
        if cap.unit == "calls":
            return spent + 1 <= cap.limit
        others = self._caps[cap]
        return (
            spent + reservation.usd + (others.margin_usd + reservation.margin_usd if others.calls else 0) <= cap.limit
        )

    def _refusal(self, cap: Cap) -> str:
        if self._shared.allowance_usd is None:
            return f"the budget of {cap} is spent until midnight UTC"
        return f"the allowance of {cap.limit:g} USD has no room for another call"

    def _add(self, day: str, usd: float, calls: int) -> None:
        evaluator, budgeted = self._evaluator, self._shared.allowance_usd is None
        self._state.spend.add(day, evaluator.monitor, evaluator.judge, budgeted=budgeted, usd=usd, calls=calls)
        self._shared.spent_usd += usd
