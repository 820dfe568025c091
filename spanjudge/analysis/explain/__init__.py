"""Says when a score changed and which slice of traffic accounts for it, or else where its failures concentrate.

A finding is an association: the slice's traces fail more often than chance allows, whatever the reason.
"""

from dataclasses import dataclass
from datetime import UTC, datetime

from spanjudge.analysis.explain.findings import Finding, Population, find
from spanjudge.analysis.explain.targets import Sides, Targets, scored_targets
from spanjudge.analysis.outside import BAD_LABELS
from spanjudge.progress import stage
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.filters import quoted
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import ALL_TIME, Window

__all__ = ["Change", "Diagnosis", "Finding", "Sides", "explain"]


@dataclass(frozen=True)
class Change:
    at: str | None  # None when two values were compared
    before: float
    after: float


@dataclass(frozen=True)
class Diagnosis:
    name: str
    n: int
    mean: float
    summary: str
    change: Change | None
    findings: list[Finding]  # best first
    got_worse: bool
    failing: str  # a filter for the results that are worse than the mean, or that have the label
    of_sessions: bool  # whether the findings' examples are


def explain(
    reader: Reader,
    state: State,
    evaluator: MonitorEvaluator,
    *,
    window: Window = ALL_TIME,
    where: str | None = None,
    between: Sides | None = None,
    label: str | None = None,
) -> Diagnosis:
    """With `label`, the score is 1 for results that have it and 0 for others, and having it counts as failing."""
    stage("Step 1 of 4: reading the results")
    targets = scored_targets(reader, state, evaluator, window=window, where=where, between=between, label=label)
    population = Population(targets)
    sides = between.words if between else None
    after, findings = find(reader, population, name=evaluator.name, within=targets.within, sides=sides)
    measure = f"The share of {targets.label!r}" if targets.label else "The mean"
    measure, mean = f"{measure} of {evaluator.name}", population.mean(population.everything)
    if after is None:
        change, alike = None, "does not differ" if between else "has not changed"
        summary = f"{measure} is {mean:.3g}, and {alike} beyond chance."
    else:
        began = datetime.fromtimestamp(population.scores.time[after].min() / 1e9, UTC)
        at = None if between else f"{began:%Y-%m-%dT%H:%M:%SZ}"
        change = Change(at, population.mean(~after), population.mean(after))
        moved = "fell" if change.after < change.before else "rose"
        summary = (
            f"{measure} {moved} from {change.before:.3g} to {change.after:.3g} {sides[1] if sides else f'at {at}'}."
        )
    got_worse = change is not None and (change.after < change.before) == targets.higher_is_better
    failing = _failing(evaluator, targets, mean)
    return Diagnosis(
        evaluator.name, targets.rows.num_rows, mean, summary, change, findings, got_worse, failing, targets.of_sessions
    )


def _failing(evaluator: MonitorEvaluator, targets: Targets, mean: float) -> str:
    result = f"annotations[{quoted(evaluator.name)}]"
    if targets.label:
        return f"{result}.label = {quoted(targets.label)}"
    worse = f"{result}.score {'<' if targets.higher_is_better else '>'} {mean:.6g}"
    if evaluator.is_outside and evaluator.info.choices:  # feedback often has only a label
        bad = f"lower({result}.label) IN ({', '.join(map(quoted, BAD_LABELS))})"
        return f"({worse} OR {result}.score IS NULL AND {bad})"
    return worse
