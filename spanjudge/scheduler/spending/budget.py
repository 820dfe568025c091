"""Hard caps on what judges may spend: reserve before a call, settle after.

A reservation is written as spend at once. So it holds between processes, and a crash can only overstate the spend.
"""

import asyncio
import sqlite3
from dataclasses import dataclass, field
from datetime import UTC, datetime

from spanjudge.errors import UsageError
from spanjudge.evaluators.judge.hooks import OverBudget
from spanjudge.scheduler.lanes import Cap, Lane
from spanjudge.scheduler.spec import BudgetSpec
from spanjudge.scheduler.state import State

DEFAULT_USD_PER_DAY = 10
DEFAULT_CALLS_PER_DAY = 10_000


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


def today(state: State) -> str:
    return datetime.fromtimestamp(state.folder.inbox.clock(), UTC).date().isoformat()


def spent_today(state: State, cap: Cap) -> float:
    """What counts against the cap so far, with the calls under way."""
    sql = f"""SELECT total({cap.unit}) FROM spend WHERE day = ?1 AND budgeted
              AND (?2 IS NULL OR monitor = ?2) AND (?3 IS NULL OR judge = ?3)"""
    return float(state.database.rows(sql, (today(state), cap.monitor, cap.judge))[0][0])


@dataclass
class Purse:
    """What lanes that draw on the same money share: their calls under way and, for `--max-usd`, the allowance."""

    allowance_usd: float | None = None
    spent_usd: float = 0
    under_way: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Budget:
    """The judge client's `Meter` for one lane."""

    def __init__(self, state: State, lane: Lane, purse: Purse) -> None:
        self._state, self._lane, self._purse = state, lane, purse
        self.usd, self.calls = 0.0, 0  # settled through this object

    async def reserve(self, max_cost_usd: float | None) -> tuple[str, float]:
        usd, purse = max_cost_usd or 0, self._purse
        async with purse.turn:  # first come, first served, which keeps a backfill in its order
            while True:
                day = today(self._state)
                with self._state.database.transaction() as db:
                    if (refusal := self._refusal(usd)) is None:
                        self._add(db, day, usd, 1)
                        purse.under_way += 1
                        return day, usd
                if not purse.under_way:
                    raise OverBudget(refusal)
                # Calls cost less than was reserved for them, so there may be room once one settles.
                purse.settled.clear()
                await purse.settled.wait()

    def settle(self, ticket: tuple[str, float], cost_usd: float | None, *, billed: bool) -> None:
        day, reserved = ticket
        usd = 0 if not billed else reserved if cost_usd is None else cost_usd
        self.usd, self.calls = self.usd + usd, self.calls + billed
        self._purse.under_way -= 1
        self._purse.settled.set()
        with self._state.database.transaction() as db:
            self._add(db, day, usd - reserved, billed - 1)

    def _refusal(self, usd: float) -> str | None:
        if (allowance := self._purse.allowance_usd) is not None:
            return f"the allowance of {allowance:g} USD is spent" if self._purse.spent_usd + usd > allowance else None
        for cap in self._lane.caps:
            if spent_today(self._state, cap) + (usd if cap.unit == "usd" else 1) > cap.limit:
                return f"the budget of {cap} is spent until midnight UTC"
        return None

    def _add(self, db: sqlite3.Connection, day: str, usd: float, calls: int) -> None:
        db.execute(
            """INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?)
               ON CONFLICT DO UPDATE SET usd = usd + excluded.usd, calls = calls + excluded.calls""",
            (day, self._lane.monitor, self._lane.judge, self._purse.allowance_usd is None, usd, calls),
        )
        self._purse.spent_usd += usd
