"""Strict caps on what judges may spend: reserve the most that a call can cost before it, and settle after."""

import asyncio
import math
import uuid
from dataclasses import dataclass, field
from typing import Self

from spanjudge.errors import UsageError
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.hooks import OverBudget
from spanjudge.scheduler.monitor_evaluator import Cap
from spanjudge.scheduler.spec import BudgetSpec
from spanjudge.scheduler.state import State
from spanjudge.scheduler.state.spend import Account, Reservation

DEFAULT_USD_PER_DAY = 10
DEFAULT_CALLS_PER_DAY = 10_000
POLL_S = 0.01  # for calls in flight to settle, which may be another process's


def caps_for(monitor: str, own: BudgetSpec, overall: BudgetSpec, *, judge: str, priced: bool | None) -> tuple[Cap, ...]:
    """The caps on a monitor's use of a judge. No judge goes without one. `priced` is None until users' code calls."""
    caps = []
    for spec, owner in ((overall, None), (own, monitor)):
        if spec.usd_per_day is not None:
            require_price(judge, priced=priced is not False)
            caps.append(Cap("usd", spec.usd_per_day, monitor=owner))
        if spec.calls_per_day is not None:
            caps.append(Cap("calls", spec.calls_per_day, monitor=owner))
    usd, calls = Cap("usd", DEFAULT_USD_PER_DAY, judge=judge), Cap("calls", DEFAULT_CALLS_PER_DAY, judge=judge)
    return tuple(caps) or {True: (usd,), False: (calls,), None: (usd, calls)}[priced]


def require_price(judge: str, *, priced: bool) -> None:
    if not priced:
        raise UsageError(
            f"a cap in USD needs a price, and none is known for the model of judge {judge!r}. Add "
            f"`price: {{input: 0.15, output: 0.60}}` (USD per million tokens) to judges.{judge}, or cap calls_per_day"
        )


@dataclass
class SharedBudget:
    """What the evaluators of one engine share. With an allowance (`--max-usd`), all spend from it under its `id`."""

    allowance_usd: float | None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by the call that is next to reserve


class Budget:
    """The judge client's `Meter` for one evaluator or command. Its spend is recorded under `monitor` and `judge`."""

    def __init__(
        self, state: State, shared_budget: SharedBudget, monitor: str, judge: str, caps: tuple[Cap, ...]
    ) -> None:
        self._state, self._shared = state, shared_budget
        allowance_usd = shared_budget.allowance_usd
        self._allowance = None if allowance_usd is None else shared_budget.id
        self._account = Account(monitor, judge, self._allowance)
        self._caps = caps if allowance_usd is None else (Cap("usd", allowance_usd),)
        # Daily caps differ between evaluators, so an evaluator that waits for its own must not hold up the others.
        self._turn = shared_budget.turn if self._allowance else asyncio.Lock()
        self.usd, self.calls = 0.0, 0  # settled through this object
        self.has_unpriced_calls = False

    @classmethod
    def for_command(cls, state: State, shared: SharedBudget, command: str, judge: Judge, overall: BudgetSpec) -> Self:
        """For calls that belong to no monitor. They count against the config's caps, unless they have an allowance."""
        if shared.allowance_usd is not None:
            require_price(judge.name, priced=judge.priced)
        caps = caps_for(command, BudgetSpec(), overall, judge=judge.name, priced=judge.priced)
        return cls(state, shared, command, judge.name, caps)

    async def reserve(self, max_cost_usd: float | None) -> Reservation:
        # A default cap, which names its judge, has one on calls beside it if the price may be unknown.
        if max_cost_usd is None and any(cap.unit == "usd" and not cap.judge for cap in self._caps):
            raise OverBudget("a cap in USD needs a price, and none is known for the judge's model: give it a `price`")
        usd = max_cost_usd or 0
        self.has_unpriced_calls |= max_cost_usd is None
        async with self._turn:  # first come, first served, which keeps a backfill in its order
            while True:
                with self._state.database.transaction():
                    if all(self._has_room(cap, usd) for cap in self._caps):
                        return self._state.spend.reserve(self._account, usd)
                await asyncio.sleep(POLL_S)

    def settle(self, reservation: Reservation, cost_usd: float | None, *, billed: bool) -> None:
        usd = 0 if not billed else reservation.usd if cost_usd is None else cost_usd
        self.usd, self.calls = self.usd + usd, self.calls + billed
        self._state.spend.settle(reservation, usd=usd, calls=billed)

    def _has_room(self, cap: Cap, usd: float) -> bool:
        """False while calls in flight may leave room, as most cost less than they reserve. Raises if they cannot."""
        spend, needed = self._state.spend, usd if cap.unit == "usd" else 1
        room = cap.limit - spend.against(cap, self._allowance)
        if needed <= room:
            return True
        room += spend.in_flight(cap, self._allowance)
        if needed <= room:
            return False
        if self._allowance:
            raise OverBudget(f"the allowance of {cap.limit:g} USD has no room for another call", room_usd=room)
        room_usd, limit_usd = (room, cap.limit) if cap.unit == "usd" else (-math.inf, math.inf)
        raise OverBudget(f"the budget of {cap} is spent until midnight UTC", room_usd=room_usd, limit_usd=limit_usd)
