"""Writes a candidate prompt from half of the labels, and compares it with the judge's own on the other half."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from spanjudge.analysis.statistics import Estimate, Sums, paired_difference, weighted_mean
from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.evaluators.classification import ClassificationEvaluator
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.hooks import judge_hooks
from spanjudge.evaluators.result import EvaluationError, Failed, NotApplicable, Outcome, Scored
from spanjudge.evaluators.spec import EvaluatorSpec
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.experiments.benchmark import candidate
from spanjudge.experiments.benchmark.candidate import Judged
from spanjudge.experiments.benchmark.measure import Labelled, LabelRule, checked_examples, plain_label
from spanjudge.experiments.benchmark.trial_run import TrialRun
from spanjudge.scheduler.pipeline import Engine
from spanjudge.scheduler.spec import BudgetSpec
from spanjudge.scheduler.spending.budget import Budget
from spanjudge.text import as_text

ACCOUNT = "(align)"  # what its spend is recorded under, in place of a monitor
FEWEST_ON_A_SIDE = 10
PAIRS_AT_ONCE = 32  # so that a budget that ends leaves pairs, and not one prompt's results


@dataclass(frozen=True)
class PromptComparison:
    """On the held-out labels for which both prompts gave one."""

    before: Estimate | None  # agreement with people
    after: Estimate | None
    difference: Estimate | None
    failed_before: int
    failed_after: int
    not_run: int
    stopped: str | None
    verdict: Literal["better", "worse", "inconclusive"]


@dataclass(frozen=True)
class Alignment:
    studied: int  # labels that the candidate could learn from
    disagreements: int  # among those
    held_out: int
    rules: list[str]
    examples: list[str]  # where those in the candidate are from
    metric_file: str | None  # the candidate. None if there was no disagreement.
    comparison: PromptComparison | None
    cost_usd: float | None


def prompted(definition: EvaluatorDefinition) -> ClassificationEvaluator:
    evaluator = None if definition.spec.python else definition.build()
    if not isinstance(evaluator, ClassificationEvaluator):
        raise UsageError(f"{definition.name} has no prompt to improve: name a built-in judge, or one from a metric")
    return evaluator


async def align(
    engine: Engine, definition: EvaluatorDefinition, examples: Sequence[Labelled], budget: BudgetSpec, writer: Judge
) -> Alignment:
    """`writer` writes the guidance. No result is stored, and nothing is adopted."""
    evaluator, info = prompted(definition), EvaluatorInfo.of(definition)
    before = TrialRun(engine, ACCOUNT, definition, info, budget)
    writing = Budget.for_command(engine.state, engine.shared_budget, ACCOUNT, writer, budget)
    studied, held_out = _split(evaluator, before.redacted(checked_examples(definition, info, examples, LabelRule())))
    judged = _judged(evaluator, studied, await before.outcomes(studied))
    wrong = sum(each.said != each.expected for each in judged)
    if not wrong:
        return Alignment(len(judged), 0, len(held_out), [], [], None, None, before.cost_usd)
    cases, chosen = candidate.disagreements(judged)[: candidate.CASES_FOR_GUIDANCE], candidate.chosen_examples(judged)
    traces = [id for each in cases for id in each.example.trace_ids or ()]
    first_seq = min((each.example.seq for each in cases if each.example.seq), default=None)
    try:
        with judge_hooks(cache=engine.replies.about(traces or None, seq=first_seq), meter=writing):
            rules = await candidate.ask_for_rules(writer, evaluator, cases)
    except EvaluationError as error:
        raise SpanjudgeError(f"no guidance could be written, so there is no candidate: {error}") from None
    metric, spec = candidate.candidate_metric(evaluator, rules, chosen), definition.spec
    spec = EvaluatorSpec(metric=metric, judge=spec.judge, input_mapping=spec.input_mapping, timeout=spec.timeout)
    edited = replace(definition, spec=spec)
    after = TrialRun(engine, ACCOUNT, edited, EvaluatorInfo.of(edited), budget)
    comparison = await _compare(before, after, held_out)
    costs = [before.cost_usd, after.cost_usd, None if writing.has_unpriced_calls else writing.usd]
    return Alignment(
        studied=len(judged),
        disagreements=wrong,
        held_out=len(held_out),
        rules=rules,
        examples=[each.example.place for each in chosen],
        metric_file=candidate.as_file(metric, chosen),
        comparison=comparison,
        cost_usd=None if None in costs else sum(filter(None, costs)),
    )


def _split(evaluator: ClassificationEvaluator, examples: Sequence[Labelled]) -> tuple[list[Labelled], list[Labelled]]:
    """Those to study and those held out, each in random order.

    A session, a trace or a file's question stays on one side, and on the same one in every run. Inputs that are held
    out are never studied, even if another trace repeats them.
    """
    bound = []
    for each in examples:
        with suppress(NotApplicable):
            inputs = evaluator.bind(each.record)
            unit = each.unit or as_text(inputs.get("reference") or inputs.get("input") or inputs)
            bound.append((hashlib.sha256(ascii(unit).encode()).hexdigest(), as_text(inputs), each))
    bound.sort(key=lambda row: row[:2])
    hidden = {inputs for unit, inputs, _ in bound if int(unit, 16) % 2}
    held_out = [replace(each, unit=unit) for unit, _, each in bound if int(unit, 16) % 2]
    studied = [each for _, inputs, each in bound if inputs not in hidden]
    if min(len(studied), len(held_out)) < FEWEST_ON_A_SIDE:
        raise UsageError(
            f"align needs {FEWEST_ON_A_SIDE} labels to study and {FEWEST_ON_A_SIDE} others to hold out, and has "
            f"{len(studied)} and {len(held_out)}. Of {len(examples)} labelled targets, {len(bound)} have the "
            f"evaluator's inputs ({', '.join(evaluator.inputs)}). Label more; 100 are a good start"
        )
    return studied, held_out


def _judged(
    evaluator: ClassificationEvaluator, examples: Sequence[Labelled], outcomes: Sequence[Outcome]
) -> list[Judged]:
    spelt = {plain_label(label): label for label in evaluator.choices}
    judged = [
        Judged(each, evaluator.bind(each.record), spelt[each.label], str(end.result.label), end.result.explanation)
        for each, end in zip(examples, outcomes, strict=True)
        if isinstance(end, Scored)
    ]
    failures = sorted((end for end in outcomes if isinstance(end, Failed)), key=lambda end: not end.waiting)
    if failures and (failures[0].waiting or len(judged) < FEWEST_ON_A_SIDE):
        raise SpanjudgeError(f"the judge labelled only {len(judged)} of {len(examples)} examples: {failures[0].error}")
    return judged


async def _compare(before: TrialRun, after: TrialRun, examples: Sequence[Labelled]) -> PromptComparison:
    rows: list[tuple[Labelled, Outcome, Outcome]] = []
    stopped = None
    for start in range(0, len(examples), PAIRS_AT_ONCE):
        some = examples[start : start + PAIRS_AT_ONCE]
        for row in zip(some, await before.outcomes(some), await after.outcomes(some), strict=True):
            if waits := [end.error for end in row[1:] if isinstance(end, Failed) and end.waiting]:
                stopped = waits[0]
            else:
                rows.append(row)
        if stopped:
            break
    both = [row for row in rows if isinstance(row[1], Scored) and isinstance(row[2], Scored)]
    units, weights = [each.unit or "" for each, _, _ in both], [each.weight for each, _, _ in both]
    difference = _difference(both)
    # A prompt must not win by failing on the hard cases, so the verdict also has to hold with failures as misses.
    bounds = [(found.low or 0, found.high or 0) if found else (0, 0) for found in (difference, _difference(rows))]
    is_better, is_worse = all(low > 0 for low, _ in bounds), all(high < 0 for _, high in bounds)
    return PromptComparison(
        before=weighted_mean(Sums.of([_agrees(each, old) for each, old, _ in both], weights, clusters=units)),
        after=weighted_mean(Sums.of([_agrees(each, new) for each, _, new in both], weights, clusters=units)),
        difference=difference,
        failed_before=sum(not isinstance(row[1], Scored) for row in rows),
        failed_after=sum(not isinstance(row[2], Scored) for row in rows),
        not_run=len(examples) - len(rows),
        stopped=stopped,
        verdict="better" if is_better else "worse" if is_worse else "inconclusive",
    )


def _agrees(example: Labelled, outcome: Outcome) -> bool:
    return isinstance(outcome, Scored) and plain_label(outcome.result.label) == example.label


def _difference(rows: Sequence[tuple[Labelled, Outcome, Outcome]]) -> Estimate | None:
    """The labels of one unit are not independent, so each unit is one pair."""
    units = defaultdict(list)
    for each, old, new in rows:
        units[each.unit].append((_agrees(each, old), _agrees(each, new), each.weight))
    columns = [list(zip(*own, strict=True)) for own in units.values()]
    old_means, new_means = ([fmean(own[side], own[2]) for own in columns] for side in (0, 1))
    return paired_difference(old_means, new_means, [sum(own[2]) for own in columns])
