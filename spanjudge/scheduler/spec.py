"""The `monitors` and `budget` sections of the config."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from spanjudge.durations import Seconds
from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.yaml_files import Section

ADAPTIVE_FLOOR = 0.4  # the share of the mean rate that every target gets, which bounds the weights
RULES_PACED_BELOW = 0.1  # pacing lowers the base rate to this share before it lowers the rules' rates too
MAX_RULES = 20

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


class Rule(Section):
    """A higher sample rate for the targets that have a matching span."""

    where: Annotated[str, Field(pattern=r"\S"), AfterValidator(_steady)]
    sample: Annotated[float, Field(gt=0, le=1)] = 1


class MonitorSpec(Section):
    scope: Scope = "span"
    where: Where = None
    sample: Rate = 1
    oversample: list[Rule] = Field(default=[], max_length=MAX_RULES)
    adaptive: bool = False
    quiet: Seconds | None = None
    max_wait: Seconds | None = None
    evaluators: list[str] = Field(min_length=1)
    budget: BudgetSpec = BudgetSpec()

    @model_validator(mode="after")
    def _each_evaluator_once(self) -> Self:
        if len(set(self.evaluators)) < len(self.evaluators):
            raise ValueError("an evaluator is listed twice")
        return self

    @model_validator(mode="after")
    def _others_have_a_chance(self) -> Self:
        if self.oversample and not self.sample:
            raise ValueError(
                "oversample needs a sample above 0, or the mean would be that of the rules' targets alone; "
                "to evaluate only those, put their filter in `where`"
            )
        return self

    @property
    def is_selective(self) -> bool:
        """Whether single targets get probabilities of their own."""
        return self.adaptive or bool(self.oversample)

    @property
    def rules(self) -> list[Rule]:
        """The lowest rate first."""
        return sorted(self.oversample, key=lambda rule: rule.sample)

    def base_rate(self, mean_rate: float) -> float:
        """The probability that every target gets, before anything is known of it."""
        return _rounded(mean_rate * ADAPTIVE_FLOOR) if self.adaptive and mean_rate < 1 else mean_rate

    def mean_rate(self, base_rate: float) -> float:
        """The rate that this base rate stands for, up to the configured one."""
        return min(_rounded(base_rate / ADAPTIVE_FLOOR) if self.adaptive else base_rate, self.sample)

    @property
    def triggers(self) -> frozenset[str]:
        """The annotations that decide which targets are evaluated."""
        return frozenset(name for each in self._filters for name in each.results)

    @property
    def _filters(self) -> list[Filter]:
        return [parse_filter(where) for where in (self.where, *(rule.where for rule in self.oversample))]

    @property
    def _default_waits_s(self) -> tuple[int, int]:
        """A filter that reads a span's trace waits for the trace."""
        for_trace = self.scope != "session" and any(each.reads_trace for each in self._filters)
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


def rule_share(share: float) -> float:
    """The share of their rates that rules keep when pacing leaves the monitor's own rate this share."""
    return min(_rounded(share / RULES_PACED_BELOW), 1)


def _rounded(rate: float) -> float:
    return float(f"{rate:.12g}")
