"""Two experiments side by side, example by example.

A run whose task crashed counts as the worst score. Leaving it out would reward a task for crashing where it is wrong.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Direction
from spanjudge.experiments.database import StoreLike, to_json
from spanjudge.experiments.display import table
from spanjudge.experiments.stored import Experiment, get_experiment
from spanjudge.text import plural

if TYPE_CHECKING:
    from spanjudge.analysis.statistics import Estimate

MAX_FLIPS_SHOWN = 20
MIN_PAIRED = 0.8  # the share of the earlier run's examples below which a comparison says too little

Verdict = Literal["better", "worse", "mixed", "changed", "no clear change", "inconclusive"]

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class Flip:
    """An example whose verdict changed: its share of passes over the repetitions, or else its score or label."""

    example_id: str
    input: Any
    before: float | str | None  # "error" where the task crashed
    after: float | str | None
    improved: bool | None  # None where neither is the better


@dataclass(frozen=True)
class Errors:
    """How many of one experiment's examples have a crash of the task, an error of the evaluator, or a skip."""

    task: int
    evaluator: int
    skipped: int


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
    flipped: list[Flip]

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
        return table(rows, title=f"{self.before} to {self.after}", notes=notes)


def compare_experiments(before: Experiment | str, after: Experiment | str, *, store: StoreLike = None) -> Comparison:
    """The paired difference and the flipped examples for each evaluator that both have. Examples pair by id."""
    old, new = (each if isinstance(each, Experiment) else get_experiment(each, store=store) for each in (before, after))
    if not (shared := [name for name in new.directions if name in old.directions]):
        raise UsageError(f"{old.id} and {new.id} share no evaluator; give them one with evaluate_experiment")
    return Comparison(old.id, new.id, {name: _difference(Pairing(old, new, name)) for name in shared})


class Side:
    """One evaluator's view of one experiment, by example id."""

    def __init__(self, experiment: Experiment, name: str, worst: float | None) -> None:
        self.examples = {run.example.id: run.example for run in experiment.runs.values()}
        self.judged = experiment.judged(name)
        self.versions = {result.version for results in self.judged.values() for result in results}
        self.crashes = _crash_rates(experiment)
        self.skipped: set[str] = set()
        self.failed: set[str] = set()
        scores: dict[str, list[float]] = {}
        for run in experiment.runs.values():
            result = run.results.get(name)
            if (score := worst if run.crashed else getattr(result, "score", None)) is not None:
                scores.setdefault(run.example.id, []).append(score)
            elif result and result.status != "ok":
                (self.skipped if result.status == "skipped" else self.failed).add(run.example.id)
        self.scores = {id: sum(values) / len(values) for id, values in scores.items()}

    @property
    def errors(self) -> Errors:
        return Errors(len(self.crashes), len(self.failed), len(self.skipped))


class Pairing:
    """Which examples of two experiments can be compared by one evaluator."""

    def __init__(self, before: Experiment, after: Experiment, name: str) -> None:
        self.name, self.direction = name, after.directions[name]
        self.worst = worst_score([*_scores(before, name), *_scores(after, name)], self.direction)
        self.old, self.new = old, new = Side(before, name, self.worst), Side(after, name, self.worst)
        self.paired = [id for id in new.scores if id in old.scores and (id in old.judged or id in new.judged)]
        self.shared = [id for id in new.examples if id in old.examples]
        self.expected_changed = {
            id for id in self.shared if not _same(old.examples[id].expected, new.examples[id].expected)
        }

    def gain(self, difference: float) -> float:
        """A difference of scores, turned so that more is better."""
        return -difference if self.direction == "minimize" else difference

    def estimate(self, unjudged: Collection[str] = ()) -> "Estimate | None":
        """Of `after - before`, with the worst score for those of the earlier examples that are now `unjudged`."""
        from spanjudge.analysis.statistics import paired_difference

        ids = [*self.paired, *unjudged]
        after = [self.new.scores.get(id, self.worst or 0) for id in ids]
        return paired_difference([self.old.scores[id] for id in ids], after)


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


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


def _flip(pairing: Pairing, id: str) -> Flip | None:
    sides, input = (pairing.old, pairing.new), pairing.new.examples[id].input
    results = [side.judged.get(id, []) for side in sides]
    scores = [mean([result.score for result in each]) for each in results]
    labels = [", ".join(sorted({result.label or "" for result in each})) for each in results]
    shown = [label if score is None else score for score, label in zip(scores, labels, strict=True)]
    if more_crashes := pairing.new.crashes.get(id, 0) - pairing.old.crashes.get(id, 0):
        return (
            Flip(id, input, shown[0], "error", False) if more_crashes > 0 else Flip(id, input, "error", shown[1], True)
        )
    if not all(results):
        return None
    before, after = (mean([result.passed for result in each]) for each in results)
    if before is not None and after is not None:
        improved: bool | None = after > before
    else:
        before, after = scores
        if before is None or after is None:
            return Flip(id, input, labels[0], labels[1], None) if labels[0] != labels[1] else None
        improved = None if pairing.direction == "neutral" else pairing.gain(after - before) > 0
    return Flip(id, input, shown[0], shown[1], improved) if before != after else None


def _crash_rates(experiment: Experiment) -> dict[str, float]:
    """For each example on which the task crashed, the share of its repetitions that did."""
    crashed: dict[str, list[bool]] = {}
    for run in experiment.runs.values():
        crashed.setdefault(run.example.id, []).append(run.crashed)
    return {id: sum(each) / len(each) for id, each in crashed.items() if any(each)}


def _scores(experiment: Experiment, name: str) -> list[float]:
    return [each.score for results in experiment.judged(name).values() for each in results if each.score is not None]


def worst_score(scores: list[float], direction: Direction) -> float | None:
    """The bad end of the scale from 0 to 1, or of the scores seen if they leave it."""
    if not scores or direction == "neutral":
        return None
    return min(0.0, *scores) if direction == "maximize" else max(1.0, *scores)


def _same(stored: Any, other: Any) -> bool:
    """Whether two expected values are equal as they are stored: as JSON, where a set is a list in any order."""
    if type(stored) is type(other) is str:
        return stored == other
    left, right = (json.loads(_ADDRESS.sub("", to_json(each))) for each in (stored, other))
    if isinstance(left, list) and isinstance(right, list) and {type(stored), type(other)} & {set, frozenset}:
        return sorted(map(repr, left)) == sorted(map(repr, right))
    return bool(left == right)
