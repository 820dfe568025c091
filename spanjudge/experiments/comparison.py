"""Two experiments side by side, example by example."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Direction
from spanjudge.experiments.database import StoreLike
from spanjudge.experiments.display import table
from spanjudge.experiments.runs import RunResult
from spanjudge.experiments.stored import Experiment, get_experiment

MAX_FLIPS_SHOWN = 20


@dataclass(frozen=True)
class Flip:
    """An example whose verdict changed: its share of passes over the repetitions, or else its score or label."""

    example_id: str
    input: Any
    before: float | str | None
    after: float | str | None
    improved: bool | None  # None where neither is the better


@dataclass(frozen=True)
class Difference:
    """One evaluator's means over the `n` examples that have a score on both sides, and `after - before`."""

    name: str
    direction: Direction
    n: int
    before: float | None
    after: float | None
    difference: float | None
    low: float | None  # the difference's 95% interval
    high: float | None
    unpaired: int  # examples that only one side could judge, or has at all
    same_version: bool
    flipped: list[Flip]


@dataclass(frozen=True)
class Comparison:
    before: str
    after: str
    differences: dict[str, Difference]

    def __getitem__(self, name: str) -> Difference:
        return self.differences[name]

    def __str__(self) -> str:
        columns = ("name", "n", "before", "after", "difference", "low", "high", "unpaired")
        rows, notes = [], []
        for each in self.differences.values():
            rows.append({column: getattr(each, column) for column in columns} | {"flipped": len(each.flipped)})
            if not each.same_version:
                notes.append(f"{each.name}: the evaluator changed between the two, which may be the whole difference")
            for flip in sorted(each.flipped, key=lambda flip: bool(flip.improved))[:MAX_FLIPS_SHOWN]:
                change = {True: "better", False: "worse", None: "changed"}[flip.improved]
                notes.append(f"{each.name} {change}: {flip.example_id} ({flip.before} to {flip.after}) {flip.input!r}")
        return table(rows, title=f"{self.before} to {self.after}", notes=notes)


def compare_experiments(before: Experiment | str, after: Experiment | str, *, store: StoreLike = None) -> Comparison:
    """The paired difference and the flipped examples for each evaluator that both have. Examples pair by id."""
    old, new = (each if isinstance(each, Experiment) else get_experiment(each, store=store) for each in (before, after))
    if not (shared := [name for name in new.directions if name in old.directions]):
        raise UsageError(f"{old.id} and {new.id} share no evaluator; give them one with evaluate_experiment")
    return Comparison(old.id, new.id, {name: difference(old, new, name) for name in shared})


def difference(before: Experiment, after: Experiment, name: str) -> Difference:
    from spanjudge.analysis.statistics import paired_difference

    old, new, direction = before.judged(name), after.judged(name), after.directions[name]
    old_scores, new_scores = before.scores(name), after.scores(name)
    paired = [id for id in new_scores if id in old_scores]
    sides = [old_scores[id] for id in paired], [new_scores[id] for id in paired]
    estimate = paired_difference(*sides)
    inputs = {run.example.id: run.example.input for run in after.runs.values()}
    flips = (_flip(id, inputs[id], old[id], new[id], direction) for id in new if id in old)
    return Difference(
        name,
        direction,
        len(paired),
        _mean(sides[0]),
        _mean(sides[1]),
        difference=estimate.mean if estimate else None,
        low=estimate.low if estimate else None,
        high=estimate.high if estimate else None,
        unpaired=len(old.keys() ^ new.keys()),
        same_version=len({result.version for side in (old, new) for each in side.values() for result in each}) < 2,
        flipped=[flip for flip in flips if flip],
    )


def _flip(id: str, input: Any, old: list[RunResult], new: list[RunResult], direction: Direction) -> Flip | None:
    scores = [_mean([result.score for result in side]) for side in (old, new)]
    labels = [", ".join(sorted({result.label or "" for result in side})) for side in (old, new)]
    before, after = (_mean([result.passed for result in side]) for side in (old, new))
    if before is not None and after is not None:
        improved: bool | None = after > before
    else:
        before, after = scores
        if before is None or after is None:
            return Flip(id, input, labels[0], labels[1], None) if labels[0] != labels[1] else None
        improved = None if direction == "neutral" else (after > before) == (direction == "maximize")
    shown = [label if score is None else score for score, label in zip(scores, labels, strict=True)]
    return Flip(id, input, shown[0], shown[1], improved) if before != after else None


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
