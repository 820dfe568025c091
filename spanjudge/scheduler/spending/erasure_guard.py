"""Keeps a record from the judge if its trace is erased while it waits in memory for its turn."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from spanjudge.evaluators.judge.hooks import Meter
from spanjudge.evaluators.result import EvaluationError
from spanjudge.privacy.tombstones import Tombstones

ERASED = "its trace was erased"


@dataclass(frozen=True, slots=True)
class ErasureGuard:
    """A `Meter`, since that is asked right before each request, retries included."""

    meter: Meter
    tombstones: Tombstones
    trace_ids: Collection[str]

    async def reserve(self, max_cost_usd: float | None) -> Any:
        if self.tombstones.traces_among(self.trace_ids):
            raise EvaluationError(ERASED, waiting=True)  # so that another trace with the same prompt asks for itself
        return await self.meter.reserve(max_cost_usd)

    def settle(self, reservation: Any, cost_usd: float | None, *, billed: bool) -> None:
        self.meter.settle(reservation, cost_usd, billed=billed)
