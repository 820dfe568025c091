"""A run: one call of the task on one example, and what each evaluator made of it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import EvaluationResult, Outcome, Scored, flatten
from spanjudge.experiments.datasets.examples import Example

NOT_RUN = "the task did not finish"

_VERDICTS = dict.fromkeys(("passed", "pass", "true", "yes", "correct"), True)
_VERDICTS |= dict.fromkeys(("failed", "fail", "false", "no", "incorrect"), False)


@dataclass(slots=True)
class RunResult:
    """One evaluator's outcome. Only an `ok` one has a score or label; the others' explanation is their reason."""

    status: Literal["ok", "skipped", "error"]
    version: str
    explanation: str | None = None
    score: float | None = None
    label: str | None = None
    passed: bool | None = None  # None where the result does not say
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, outcome: Outcome, evaluator: Evaluator) -> "RunResult":
        flat = flatten(outcome)
        passed = _passes(outcome.result, evaluator) if isinstance(outcome, Scored) else None
        return cls(flat.status, evaluator.version, flat.explanation, flat.score, flat.label, passed, flat.metadata)


@dataclass(slots=True)
class Run:
    """A run with an `error` has no output, and is not evaluated."""

    example: Example
    repetition: int = 1
    output: Any = None
    error: str | None = NOT_RUN
    duration_ms: float | None = None
    trace_id: str | None = None
    results: dict[str, RunResult] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return f"{self.example.id}#{self.repetition}"

    def lacks(self, evaluator: Evaluator) -> bool:
        """Whether there is an output of which this version of the evaluator has yet to give its judgement."""
        known = self.results.get(evaluator.name)
        return self.error is None and (not known or known.status == "error" or known.version != evaluator.version)


def _passes(result: EvaluationResult, evaluator: Evaluator) -> bool | None:
    """A metric's own verdict; else whether the score is on the good side of its threshold or of its range's middle."""
    if result.label in ("passed", "failed"):
        return result.label == "passed"
    if evaluator.direction == "neutral":
        return None
    if result.score is None:
        is_high = _VERDICTS.get((result.label or "").lower())
    elif (threshold := getattr(evaluator, "threshold", None)) is not None:
        is_high = result.score >= threshold
    else:
        scale = getattr(evaluator, "choices", None)
        low, high = (min(scale.values()), max(scale.values())) if scale else (0, 1)
        is_high = result.score >= (low + high) / 2 if low <= result.score <= high else None
    return None if is_high is None else is_high == (evaluator.direction == "maximize")
