"""Where an evaluator's results turn from fails into passes."""

from dataclasses import dataclass
from typing import Self

from spanjudge.evaluators.evaluator import Direction, Evaluator

_IS_HIGH = dict.fromkeys(("passed", "pass", "true", "yes", "correct"), True)
_IS_HIGH |= dict.fromkeys(("failed", "fail", "false", "no", "incorrect"), False)


@dataclass(frozen=True)
class PassMark:
    """The evaluator's threshold, or else the middle of its scale, from `low` to `high`."""

    direction: Direction = "maximize"
    threshold: float | None = None
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def of(cls, evaluator: Evaluator) -> Self:
        scale = [score for score in getattr(evaluator, "choices", {}).values() if score is not None] or [0.0, 1.0]
        return cls(evaluator.direction, getattr(evaluator, "threshold", None), min(scale), max(scale))

    @property
    def at(self) -> float:
        return (self.low + self.high) / 2 if self.threshold is None else self.threshold

    def passes(self, score: float | None, label: str | None) -> bool | None:
        """A metric's own verdict, or else whether the result is on the good side. None where it does not say."""
        if label in ("passed", "failed"):
            return label == "passed"
        is_high = self.is_high(score, label)
        return None if is_high is None or self.direction == "neutral" else is_high == (self.direction == "maximize")

    def is_high(self, score: float | None, label: str | None) -> bool | None:
        """Whether the result reaches the mark, be that good or bad."""
        if score is None:
            return _IS_HIGH.get((label or "").lower())
        return score >= self.at if self.threshold is not None or self.low <= score <= self.high else None
