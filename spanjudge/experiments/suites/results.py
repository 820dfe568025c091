"""What a suite gives back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.values import answer_in
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.datasets.versions import Dataset
from spanjudge.experiments.display import table
from spanjudge.experiments.metrics import EvalOutcome
from spanjudge.experiments.runs import Run
from spanjudge.experiments.stored import Experiment
from spanjudge.experiments.suites.gates import GateResult, Verdict, overall
from spanjudge.text import as_text, plural

if TYPE_CHECKING:
    from spanjudge.experiments.tracing import Tracing

MAX_CASES_SHOWN = 20


@dataclass(slots=True)
class MetricResult:
    name: str
    outcome: EvalOutcome
    reporter_errors: list[Exception] = field(default_factory=list)

    @property
    def metric_name(self) -> str:
        return self.name


@dataclass(slots=True)
class CaseResult:
    case: Example
    output: Any
    target_error: str | None
    duration_ms: float | None
    metrics: list[MetricResult]
    repetition: int
    name: str  # the case's id, with `#2` and so on in a suite that repeats

    @classmethod
    def of(cls, run: Run, names: list[str], repetitions: int) -> "CaseResult":
        metrics = [MetricResult(name, _outcome(run, name)) for name in names]
        name = run.id if repetitions > 1 else run.example.id
        return cls(run.example, run.output, run.error, run.duration_ms, metrics, run.repetition, name)

    def explain(self, metric: MetricResult) -> str:
        """Why a metric did not pass."""
        outcome = metric.outcome
        if outcome.invalid:
            return outcome.reason or ""
        expected = "" if self.case.expected is None else f"; expected {as_text(self.case.expected)!r:.120}"
        got = as_text(answer_in(self.output))
        return f"{outcome.comment or f'score {outcome.score}'}; got {got!r:.120}{expected}"


@dataclass
class SuiteResult:
    """`passed`, `failed` and `invalid` count outcomes, one for each run and metric. `results` is in case order."""

    name: str
    passed: int
    failed: int
    invalid: int
    duration_ms: float
    gates: list[GateResult]
    results: list[CaseResult] = field(repr=False)
    experiment: Experiment = field(repr=False)  # the same results, to compare or to put in pandas
    metrics: list[Evaluator] = field(repr=False)
    dataset: Dataset | None = field(default=None, repr=False)
    baselines: list[Experiment] = field(default_factory=list, repr=False)  # that the gates compared it with
    tracing: "Tracing | None" = field(default=None, repr=False)  # holds the runs' spans until they are stored
    reporter_errors: list[Exception] = field(default_factory=list)  # from the reporters' `finish`

    def __str__(self) -> str:
        missed = self.missed()
        notes = [
            f"{metric.outcome.status}: {metric.name} on {case.name}: {case.explain(metric)}"
            for case, metric in missed[:MAX_CASES_SHOWN]
        ]
        if len(missed) > MAX_CASES_SHOWN:
            notes.append(f"and {len(missed) - MAX_CASES_SHOWN:,} more")
        notes += [*self.experiment.reliability(), *self.gate_notes()]
        return table(self.summary(), title=f"{self.name}: {self.verdict}, {self.size}", notes=notes)

    @property
    def size(self) -> str:
        times = self.experiment.repetitions
        return plural(len(self.results) // times, "case") + (f", {times} times each" if times > 1 else "")

    def summary(self) -> list[dict[str, Any]]:
        """For each metric, its counts, and its mean with a 95% interval."""
        counts = Counter((metric.name, metric.outcome.status) for case in self.results for metric in case.metrics)
        return [
            {"metric": row["name"]}
            | {status: counts[row["name"], status] for status in ("passed", "failed", "invalid")}
            | {key: row[key] for key in ("mean", "low", "high")}
            for row in self.experiment.summary()
        ]

    def missed(self) -> list[tuple[CaseResult, MetricResult]]:
        return [(case, metric) for case in self.results for metric in case.metrics if not metric.outcome.passed]

    def gate_notes(self) -> list[str]:
        """A line for each gate, but the implicit ones that are met."""
        return [
            f"gate {gate.verdict}: {' '.join(filter(None, [gate.metric, gate.gate]))}: {gate.detail}"
            for gate in self.gates
            if gate.verdict != "passed" or gate.gate not in ("max_invalid", "all_pass")
        ]

    @property
    def verdict(self) -> Verdict:
        return overall([gate.verdict for gate in self.gates])

    def assert_passed(self) -> None:
        """For pytest: fail, with the summary, unless every gate is met."""
        __tracebackhide__ = True
        if self.verdict != "passed":
            raise AssertionError(str(self))


def _outcome(run: Run, name: str) -> EvalOutcome:
    result = run.results.get(name)
    if result is None:
        return EvalOutcome(None, "invalid", f"the target failed: {run.error}" if run.error else "it did not finish")
    if result.passed is not None:
        return EvalOutcome(result.score, "passed" if result.passed else "failed", result.explanation, result.metadata)
    reason = result.explanation
    if result.status == "ok" and result.label != "invalid":
        value = result.label if result.score is None else result.score
        reason = f"{value!r} is neither a pass nor a fail: return a bool or an EvalOutcome, or gate on its score"
    return EvalOutcome(result.score, "invalid", reason, result.metadata)
