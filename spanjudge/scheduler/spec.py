"""The `monitors` and `budget` sections of the config."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from spanjudge.durations import Seconds
from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import parse_filter
from spanjudge.yaml_files import Section

_DEFAULT_WAITS_S = {"span": (0, 900), "document": (0, 900), "trace": (10, 900), "session": (1_800, 86_400)}
_CLOCK = re.compile(r"\b(now|current_timestamp|current_date)\b", re.IGNORECASE)  # as the filter's own SQL spells them


def _steady(where: str | None) -> str | None:
    """Ledgers and reports apply the filter anew, so it must give tomorrow the answer that it gave today."""
    parsed = parse_filter(where)
    outside_quotes = f"{parsed.source} {parsed.sql}".split("'")[::2]
    if any(map(_CLOCK.search, outside_quotes)):
        raise ValueError(
            "a monitor's filter cannot read the clock, or its results would drop out of reports as they age. "
            "Give --since to `spanjudge backfill` or `report`, or compare with received_at"
        )
    return where


Where = Annotated[str | None, AfterValidator(_steady)]
Rate = Annotated[float, Field(ge=0, le=1)]


class BudgetSpec(Section):
    """Hard caps on judge calls, per UTC day."""

    usd_per_day: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    calls_per_day: int | None = Field(default=None, ge=0)


class MonitorSpec(Section):
    scope: Scope = "span"
    where: Where = None
    sample: Rate = 1
    quiet: Seconds | None = None
    max_wait: Seconds | None = None
    evaluators: list[str] = Field(min_length=1)
    budget: BudgetSpec = BudgetSpec()

    @model_validator(mode="after")
    def _each_evaluator_once(self) -> Self:
        if len(set(self.evaluators)) < len(self.evaluators):
            raise ValueError("an evaluator is listed twice")
        return self

    @property
    def triggers(self) -> frozenset[str]:
        """The annotations that decide which targets are evaluated."""
        return frozenset(parse_filter(self.where).results)

    @property
    def _default_waits_s(self) -> tuple[int, int]:
        """A filter that reads a span's trace waits for the trace."""
        for_trace = self.scope != "session" and parse_filter(self.where).reads_trace
        return _DEFAULT_WAITS_S["trace" if for_trace else self.scope]

    @property
    def quiet_s(self) -> float:
        """How long a unit must go without a new span."""
        return self._default_waits_s[0] if self.quiet is None else self.quiet

    @property
    def max_wait_s(self) -> float:
        """How long to wait in all, for a root that never comes or a target that is never quiet."""
        default = self._default_waits_s[1]
        return max(default, self.quiet_s) if self.max_wait is None else self.max_wait
