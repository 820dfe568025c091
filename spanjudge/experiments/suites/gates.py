"""Whether a suite's results clear its gates. What could not be measured is inconclusive, and never a pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.checks import Check
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.experiments.pairing import ROUNDING, worst_score
from spanjudge.experiments.repetitions import Verdicts, all_pass, any_passes, check_k, verdicts_of
from spanjudge.experiments.stored import Experiment
from spanjudge.experiments.suites.baselines import MIN_COVERED, Drop, measure_drop
from spanjudge.experiments.suites.spec import Gates
from spanjudge.text import plural

Verdict = Literal["passed", "failed", "inconclusive"]


@dataclass(frozen=True)
class GateResult:
    metric: str | None
    gate: str
    verdict: Verdict
    detail: str


def overall(verdicts: list[Verdict]) -> Verdict:
    """A failure that is certain outranks what is unknown."""
    return "failed" if "failed" in verdicts else "inconclusive" if "inconclusive" in verdicts else "passed"


def validate_gates(gates: Gates, metrics: Sequence[Evaluator], repetitions: int) -> None:
    """Refuse a bound that names no metric, or that a worse result would meet more easily."""
    by_name = {metric.name: metric for metric in metrics}
    check_k(gates.k or repetitions, repetitions)
    for name in (
        gates.min_pass_hat_k | gates.min_pass_at_k | gates.min_score | gates.max_score
    ).keys() - by_name.keys():
        raise UsageError(f"a gate names {name!r}, which is not a metric{suggestion(name, by_name)}")
    for gate, bounds, wrong in (("min_score", gates.min_score, "minimize"), ("max_score", gates.max_score, "maximize")):
        for name, bound in bounds.items():
            metric = by_name[name]
            mark, has_scale = PassMark.of(metric), isinstance(metric, Check) or hasattr(metric, "choices")
            # A function that counts something has the default direction, whether or not more is better.
            is_count = gate == "max_score" and bound > mark.high and not has_scale and gates.max_drop is None
            if metric.direction == wrong and not is_count:
                better, other = ("lower", "max_score") if gate == "min_score" else ("higher", "min_score")
                raise UsageError(
                    f"{gate} points against the direction of {name!r}, for which {better} is better ({wrong}): "
                    f"use {other}, or give the evaluator another `direction`"
                )
            if gate == "max_score" and has_scale and bound > mark.high:
                raise UsageError(f"max_score of {name!r} is {bound:g}, but its scores end at {mark.high:g}")


def check_gates(
    experiment: Experiment, metrics: Sequence[Evaluator], gates: Gates, baselines: list[Experiment]
) -> list[GateResult]:
    if not experiment.runs or not metrics:
        return [
            GateResult(None, "not_empty", "inconclusive", f"there are no {'metrics' if experiment.runs else 'cases'}")
        ]
    return [result for metric in metrics for result in _check_metric(experiment, metric, gates, baselines)]


def _check_metric(
    experiment: Experiment, metric: Evaluator, gates: Gates, baselines: list[Experiment]
) -> Iterator[GateResult]:
    name = metric.name
    results = [result for each in experiment.judged(name).values() for result in each]
    verdicts = [result.passed for result in results if result.passed is not None]
    scores = [result.score for result in results if result.score is not None]
    has_bounds = name in gates.min_score or name in gates.max_score
    has_chance = name in gates.min_pass_hat_k or name in gates.min_pass_at_k
    has_drop = gates.needs_baseline and metric.direction != "neutral"
    # A mean with bounds of its own needs no verdicts, which a count or a latency does not have.
    min_pass_rate = None if has_bounds else gates.min_pass_rate
    must_all_pass = min_pass_rate is None and not (
        has_bounds or has_chance or (has_drop and gates.max_drop is not None)
    )
    judged = len(verdicts if must_all_pass or has_chance or min_pass_rate is not None else scores)
    if has_drop:
        judged = min(judged, len(scores))

    total = len(experiment.runs)
    is_measured = judged > 0 and (total - judged) / total <= gates.max_invalid + ROUNDING
    runs = "cases" if experiment.repetitions == 1 else "runs"
    detail = f"{total - judged} of {total} {runs} could not be judged; at most {gates.max_invalid:.4g} of them may be"
    yield GateResult(name, "max_invalid", "passed" if is_measured else "inconclusive", detail)
    if must_all_pass and (is_measured or not all(verdicts)):
        yield _result(name, "all_pass", all(verdicts), f"{verdicts.count(False)} of {judged} {runs} failed")
    if has_drop:  # Crashes count in it, so it can fail for certain with few cases judged.
        drop = _check_drop(experiment, metric, gates.max_drop or 0, baselines)
        if is_measured or drop.verdict == "failed":
            yield drop
    if not is_measured:
        return
    yield from _check_chances(experiment, name, gates)
    if min_pass_rate is not None:
        yield _check_bound(experiment, metric, "min_pass_rate", min_pass_rate, verdicts)
    for gate, bounds in (("min_score", gates.min_score), ("max_score", gates.max_score)):
        if name in bounds:
            yield _check_bound(experiment, metric, gate, bounds[name], scores)


def _check_chances(experiment: Experiment, name: str, gates: Gates) -> Iterator[GateResult]:
    """A run that was not judged could have gone either way, so a gate is met only if it would be had that failed."""
    k, judged = gates.k or experiment.repetitions, verdicts_of(experiment.runs.values(), name)
    examples = dict.fromkeys(run.example.id for run in experiment.runs.values())

    def with_the_rest(passed: bool) -> Verdicts:
        return {
            id: (judged.get(id, []) + [passed] * experiment.repetitions)[: experiment.repetitions] for id in examples
        }

    for gate, title, chance in (("min_pass_hat_k", f"pass^{k}", all_pass), ("min_pass_at_k", f"pass@{k}", any_passes)):
        if (bound := getattr(gates, gate).get(name)) is not None:
            worst, best = chance(with_the_rest(False), k), chance(with_the_rest(True), k)
            assert worst is not None and best is not None  # noqa: PT018
            unsure = f"between {worst:.3f} and {best:.3f}, as some runs were not judged"
            value = worst.described() if worst == best else unsure
            verdict: Verdict = (
                "passed" if worst >= bound - ROUNDING else "failed" if best < bound - ROUNDING else "inconclusive"
            )
            yield GateResult(name, gate, verdict, f"{title} is {value}; the minimum is {bound:g}")


def _check_bound(
    experiment: Experiment, metric: Evaluator, gate: str, bound: float, values: Sequence[float]
) -> GateResult:
    """A case that the target did not answer counts as the worst value, or crashing would beat a wrong answer."""
    unanswered = raised = 0
    for run in experiment.runs.values():
        result = run.results.get(metric.name)
        if result is None or result.status != "ok":
            if run.output is None:
                unanswered += 1
            # A judge's errors are chance, which `max_invalid` allows for. Code fails because of the output.
            elif result and result.status == "error" and metric.kind != "llm":
                raised += 1
    sign = -1 if gate == "max_score" else 1
    worst = worst_score([*values], "maximize" if sign > 0 else "minimize") or 0

    def mean_with(lost: int) -> float:
        return (sum(values) + lost * worst) / (len(values) + lost)

    def is_met(lost: int) -> bool:
        return sign * (mean_with(lost) - bound) >= -ROUNDING

    detail = f"the {'pass rate' if gate == 'min_pass_rate' else 'mean'} is {mean_with(unanswered):.4g}"
    if unanswered:
        detail += f", counting {plural(unanswered, 'case')} with no answer as {worst:g}"
    detail += f"; the {'minimum' if sign > 0 else 'maximum'} is {bound:g}"
    if is_met(unanswered) and not is_met(unanswered + raised):
        detail += f"; the metric raised on {plural(raised, 'case')}, so it may be {mean_with(unanswered + raised):.4g}"
        return GateResult(metric.name, gate, "inconclusive", detail)
    return _result(metric.name, gate, is_met(unanswered), detail)


def _check_drop(experiment: Experiment, metric: Evaluator, max_drop: float, baselines: list[Experiment]) -> GateResult:
    name = metric.name
    drops = [measure_drop(each, experiment, metric) for each in baselines if each.scores(name)]
    accept = f"; to accept this run once it is stored: spanjudge experiment set-baseline {experiment.id}"
    if not drops:
        if baselines and (gone := _scored(baselines[0]) - experiment.directions.keys()):
            detail = f"the baseline {baselines[0].id} has {min(gone)!r} in place of this metric"
            return GateResult(name, "max_drop", "inconclusive", detail + accept)
        lack = f"the baseline {baselines[0].id} lacks this metric" if baselines else "there is no baseline yet"
        return GateResult(name, "baseline", "inconclusive", f"{lack}; if this run is stored, it may become one")
    worst = max(drops, key=lambda drop: (drop.obstacle is None, drop.size))
    if worst.size <= max_drop + ROUNDING and (doubt := _doubt(drops, max_drop, len(experiment.scores(name)))):
        return GateResult(name, "max_drop", "inconclusive", doubt + accept)
    detail = f"{worst.before:.4g} in {worst.baseline} and now {worst.after:.4g}, on {plural(worst.cases, 'case')}"
    detail += f"; it may worsen by {max_drop:g}"
    if worse := worst.worse:
        detail += f"; worse on {', '.join(worse[:10])}" + (f" and {len(worse) - 10} more" if len(worse) > 10 else "")
    return _result(name, "max_drop", worst.size <= max_drop + ROUNDING, detail)


def _scored(experiment: Experiment) -> set[str]:
    return {name for name in experiment.directions if experiment.scores(name)}


def _doubt(drops: list[Drop], max_drop: float, cases: int) -> str | None:
    """Why a drop that is small enough on the paired cases does not show that all is well."""
    for drop in drops:
        if drop.obstacle:
            return f"it cannot be compared with the baseline {drop.baseline}: {drop.obstacle}"
        if drop.hidden > max_drop + ROUNDING:
            return f"cases changed or lost their score since {drop.baseline}, so it may be {drop.hidden:.4g} worse"
    covered = max(drop.cases for drop in drops)
    return f"the baseline has only {covered} of these {cases} cases" if covered < MIN_COVERED * cases else None


def _result(name: str, gate: str, is_met: bool, detail: str) -> GateResult:
    return GateResult(name, gate, "passed" if is_met else "failed", detail)
