"""Two experiments side by side: a verdict for each evaluator, and the examples that changed."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from spanjudge.evaluators.evaluator import Direction
from spanjudge.experiments.changes import ExampleChange, changed_examples
from spanjudge.experiments.database import StoreLike
from spanjudge.experiments.display import table
from spanjudge.experiments.pairing import MIN_PAIRED, Errors, Pairing, mean
from spanjudge.experiments.stored import Experiment, get_experiment
from spanjudge.text import plural

if TYPE_CHECKING:
    from spanjudge.analysis.statistics import Estimate

MAX_FLIPS_SHOWN = 20

Verdict = Literal["better", "worse", "mixed", "changed", "no clear change", "inconclusive"]


@dataclass(frozen=True)
class FlippedExample:
    """An example whose verdict changed: its share of passes over the repetitions, or else its score or label."""

    example_id: str
    input: Any
    before: float | str | None  # "error" where the task crashed
    after: float | str | None
    improved: bool | None  # None where neither is the better


@dataclass(frozen=True)
class Difference:
    """One evaluator's means over the `n` examples that have a score or a crash on both sides, and `after - before`."""

    name: str
    direction: Direction
    verdict: Verdict
    n: int
    before: float | None
    after: float | None
    difference: float | None
    low: float | None  # the difference's 95% interval
    high: float | None
    unpaired: int  # examples that only one side could judge, or has at all
    errors_before: Errors
    errors_after: Errors
    same_version: bool
    expected_changed: int  # examples whose expected value differs between the two
    flipped: list[FlippedExample]

    @property
    def notes(self) -> list[str]:
        """What else than the task's answers may have moved the means."""
        old, new = self.errors_before, self.errors_after
        counted = (
            ("the task crashed", old.task, new.task, "; a crash counts as the worst score"),
            ("the evaluator failed", old.evaluator, new.evaluator, ""),
            ("the evaluator was skipped", old.skipped, new.skipped, ""),
        )
        notes = [
            f"{what} on {plural(a, 'example')} before and {b:,} after{rest}" for what, a, b, rest in counted if a or b
        ]
        if not self.same_version:
            notes.append("the evaluator changed between the two, which may be the whole difference")
        if self.expected_changed:
            notes.append(f"the expected value differs between the two on {plural(self.expected_changed, 'example')}")
        return notes


@dataclass(frozen=True)
class Comparison:
    before: str
    after: str
    differences: dict[str, Difference]
    changes: list[ExampleChange]  # the worse first, then the better, then the others; in each the largest first

    def __getitem__(self, name: str) -> Difference:
        return self.differences[name]

    def __str__(self) -> str:
        columns = ("name", "verdict", "n", "before", "after", "difference", "low", "high", "unpaired")
        rows, notes = [], []
        for each in self.differences.values():
            rows.append({column: getattr(each, column) for column in columns} | {"flipped": len(each.flipped)})
            notes += [f"{each.name}: {note}" for note in each.notes]
            for flip in sorted(each.flipped, key=lambda flip: bool(flip.improved))[:MAX_FLIPS_SHOWN]:
                change = {True: "better", False: "worse", None: "changed"}[flip.improved]
                notes.append(f"{each.name} {change}: {flip.example_id} ({flip.before} to {flip.after}) {flip.input!r}")
        kinds = Counter(change.kind for change in self.changes)
        notes.append(f"examples: {', '.join(f'{kinds[kind]:,} {kind}' for kind in ('worse', 'better', 'changed'))}")
        if not self.differences:
            notes.append("they share no evaluator, so only crashes and outputs are compared")
            notes += [f"{each.kind}: {each.example_id} ({each.reason})" for each in self.changes[:MAX_FLIPS_SHOWN]]
        return table(rows, title=f"{self.before} to {self.after}", notes=notes)


def compare_experiments(before: Experiment | str, after: Experiment | str, *, store: StoreLike = None) -> Comparison:
    """The paired difference and the flipped examples for each evaluator that both have. Examples pair by id."""
    old, new = (each if isinstance(each, Experiment) else get_experiment(each, store=store) for each in (before, after))
    pairings = [Pairing(old, new, name) for name in new.directions if name in old.directions]
    differences = {pairing.name: _difference(pairing) for pairing in pairings}
    return Comparison(old.id, new.id, differences, changed_examples(old, new, pairings))


def _difference(pairing: Pairing) -> Difference:
    old, new, estimate = pairing.old, pairing.new, pairing.estimate()
    flips = (_flip(pairing, id) for id in pairing.shared)
    return Difference(
        pairing.name,
        pairing.direction,
        _verdict(pairing, estimate),
        len(pairing.paired),
        mean([old.scores[id] for id in pairing.paired]),
        mean([new.scores[id] for id in pairing.paired]),
        difference=estimate.mean if estimate else None,
        low=estimate.low if estimate else None,
        high=estimate.high if estimate else None,
        unpaired=len({*old.judged} - {*new.judged, *new.crashes}) + len({*new.judged} - {*old.judged, *old.crashes}),
        errors_before=old.errors,
        errors_after=new.errors,
        same_version=len(old.versions | new.versions) < 2,
        expected_changed=len(pairing.expected_changed),
        flipped=[flip for flip in flips if flip],
    )


def _verdict(pairing: Pairing, estimate: "Estimate | None") -> Verdict:
    old, new = pairing.old, pairing.new
    sign = _sign(pairing, estimate)
    if sum(new.crashes.get(id, 0) - old.crashes.get(id, 0) for id in pairing.shared) > 0:
        return "mixed" if sign > 0 and pairing.direction != "neutral" else "worse"
    if sign and pairing.direction == "neutral":
        return "changed"
    if sign < 0:
        return "worse"
    unjudged = [id for id in pairing.shared if id in old.judged and id in old.scores and id not in new.scores]
    if not pairing.paired or len(pairing.paired) < MIN_PAIRED * len(old.scores.keys() & old.judged.keys()):
        return "inconclusive"
    if sign > 0:  # It must hold whatever the examples that lost their score would have got.
        return "better" if not unjudged or _sign(pairing, pairing.estimate(unjudged)) > 0 else "inconclusive"
    return "no clear change"


def _sign(pairing: Pairing, estimate: "Estimate | None") -> int:
    """1 for a gain beyond chance, -1 for such a loss, and otherwise 0."""
    if not estimate or estimate.low is None or estimate.high is None or estimate.low <= 0 <= estimate.high:
        return 0
    return 1 if pairing.gain(estimate.mean) > 0 else -1


def _flip(pairing: Pairing, id: str) -> FlippedExample | None:
    sides, input = (pairing.old, pairing.new), pairing.new.examples[id].input
    results = [side.judged.get(id, []) for side in sides]
    scores = [mean([result.score for result in each]) for each in results]
    labels = [side.labels(id) for side in sides]
    shown = [label if score is None else score for score, label in zip(scores, labels, strict=True)]
    if more_crashes := pairing.new.crashes.get(id, 0) - pairing.old.crashes.get(id, 0):
        return (
            FlippedExample(id, input, shown[0], "error", False)
            if more_crashes > 0
            else FlippedExample(id, input, "error", shown[1], True)
        )
    if not all(results):
        return None
    before, after = (side.pass_rate(id) for side in sides)
    if before is not None and after is not None:
        improved: bool | None = after > before
    else:
        before, after = scores
        if before is None or after is None:
            return FlippedExample(id, input, labels[0], labels[1], None) if labels[0] != labels[1] else None
        improved = None if pairing.direction == "neutral" else pairing.gain(after - before) > 0
    return FlippedExample(id, input, shown[0], shown[1], improved) if not math.isclose(before, after) else None
