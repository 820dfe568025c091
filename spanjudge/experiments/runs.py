"""A run: one call of the task on one example, and what each evaluator made of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.evaluators.result import Outcome, flatten
from spanjudge.experiments.datasets.examples import Example

NOT_RUN = "the task did not finish"
OTHER_TRACE = "other_trace_id"  # in a result's metadata: a trace that it may quote, so that it is erased with that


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
        passed = PassMark.of(evaluator).passes(flat.score, flat.label)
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

    @property
    def crashed(self) -> bool:
        return self.error not in (None, NOT_RUN)

    def record(self, traced: Mapping[str, Any]) -> dict[str, Any]:
        """What its evaluators read, given the fields that its spans make.

        The example's own fields come first, unless it was taken from a trace: then they tell of an earlier run.
        """
        given, basic = self.example.record(), {"repetition": self.repetition, "duration_ms": self.duration_ms}
        if traced and self.example.trace_id:
            given |= {name: value for name, value in traced.items() if value is not None}
        return {**basic, **traced, **given, "output": self.output}

    def lacks(self, evaluator: Evaluator) -> bool:
        """Whether there is an output of which this version of the evaluator has yet to give its judgement."""
        known = self.results.get(evaluator.name)
        if not known or known.status == "error":
            return self.error is None
        return (
            self.error is None and known.version != evaluator.version and known.version not in evaluator.former_versions
        )
