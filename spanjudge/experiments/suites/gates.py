"""Whether a suite's results clear its gates. What could not be measured is inconclusive, and never a pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from spanjudge.experiments.comparison import difference
from spanjudge.experiments.stored import Experiment
from spanjudge.experiments.suites.spec import Gates

Verdict = Literal["passed", "failed", "inconclusive"]

_ROUNDING = 1e-9  # 0.8 - 0.7 is a drop of 0.1, whatever floats say


@dataclass(frozen=True)
class GateResult:
    metric: str | None
    gate: str
    verdict: Verdict
    detail: str


def overall(verdicts: list[Verdict]) -> Verdict:
    """A failure that is certain outranks what is unknown."""
    return "failed" if "failed" in verdicts else "inconclusive" if "inconclusive" in verdicts else "passed"


def check_gates(experiment: Experiment, gates: Gates, baseline: Experiment | None) -> list[GateResult]:
    if not experiment.runs or not experiment.directions:
        return [
            GateResult(None, "not_empty", "inconclusive", f"there are no {'metrics' if experiment.runs else 'cases'}")
        ]
    return [result for name in experiment.directions for result in _check_metric(experiment, name, gates, baseline)]


def _check_metric(experiment: Experiment, name: str, gates: Gates, baseline: Experiment | None) -> Iterator[GateResult]:
    results = [result for each in experiment.judged(name).values() for result in each]
    verdicts = [result.passed for result in results if result.passed is not None]
    scores = [result.score for result in results if result.score is not None]
    has_bounds = name in gates.min_score or name in gates.max_score
    has_drop = gates.max_drop is not None and experiment.directions[name] != "neutral"
    # A mean with bounds of its own needs no verdicts, which a count or a latency does not have.
    min_pass_rate = None if has_bounds else gates.min_pass_rate
    must_all_pass = min_pass_rate is None and not has_bounds and not has_drop
    judged = len(verdicts if must_all_pass or min_pass_rate is not None else scores)
    if has_drop:
        judged = min(judged, len(scores))

    total = len(experiment.runs)
    is_measured = judged > 0 and (total - judged) / total <= gates.max_invalid + _ROUNDING
    detail = f"{total - judged} of {total} cases could not be judged; at most {gates.max_invalid:.4g} of them may be"
    yield GateResult(name, "max_invalid", "passed" if is_measured else "inconclusive", detail)
    if must_all_pass and (is_measured or not all(verdicts)):
        yield _result(name, "all_pass", all(verdicts), f"{verdicts.count(False)} of {judged} cases failed")
    if not is_measured:
        return
    if min_pass_rate is not None:
        rate = sum(verdicts) / len(verdicts)
        detail = f"the pass rate is {rate:.4g}; the minimum is {min_pass_rate:g}"
        yield _result(name, "min_pass_rate", rate >= min_pass_rate - _ROUNDING, detail)
    for gate, bounds, sign in (("min_score", gates.min_score, 1), ("max_score", gates.max_score, -1)):
        if name in bounds:
            mean = sum(scores) / len(scores)
            detail = f"the mean is {mean:.4g}; the {'minimum' if sign > 0 else 'maximum'} is {bounds[name]:g}"
            yield _result(name, gate, sign * (mean - bounds[name]) >= -_ROUNDING, detail)
    if has_drop:
        yield _check_drop(experiment, name, gates.max_drop or 0, baseline)


def _check_drop(experiment: Experiment, name: str, max_drop: float, baseline: Experiment | None) -> GateResult:
    change = baseline and difference(baseline, experiment, name)
    if not baseline or not change or change.difference is None:
        lack = f"the baseline {baseline.id} has no score for these cases" if baseline else "there is no baseline yet"
        return GateResult(name, "baseline", "inconclusive", f"{lack}; if this run is stored, the next compares with it")
    drop = -change.difference if change.direction == "maximize" else change.difference
    detail = f"{change.before:.4g} in {baseline.id} and now {change.after:.4g}, on {change.n} cases"
    detail += f"; it may worsen by {max_drop:g}"
    if worse := [flip.example_id for flip in change.flipped if flip.improved is False]:
        detail += f"; worse on {', '.join(worse[:10])}" + (f" and {len(worse) - 10} more" if len(worse) > 10 else "")
    if not change.same_version:
        detail += "; the metric itself has changed since"
    return _result(name, "max_drop", drop <= max_drop + _ROUNDING, detail)


def _result(name: str, gate: str, is_met: bool, detail: str) -> GateResult:
    return GateResult(name, gate, "passed" if is_met else "failed", detail)
