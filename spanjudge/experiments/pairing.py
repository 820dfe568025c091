"""Which examples of two experiments can be compared, and with what scores.

A run whose task crashed counts as the worst score. Leaving it out would reward a task for crashing where it is wrong.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from spanjudge.evaluators.evaluator import Direction
from spanjudge.experiments.database import to_json
from spanjudge.experiments.stored import Experiment

if TYPE_CHECKING:
    from spanjudge.analysis.statistics import Estimate

MIN_PAIRED = 0.8  # the share of the earlier run's examples below which a comparison says too little
ROUNDING = 1e-9  # 0.8 - 0.7 is a drop of 0.1, whatever floats say

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class Errors:
    """How many of one experiment's examples have a crash of the task, an error of the evaluator, or a skip."""

    task: int
    evaluator: int
    skipped: int


class PairedSide:
    """One evaluator's view of one experiment, by example id."""

    def __init__(self, experiment: Experiment, name: str, worst: float | None) -> None:
        self.examples = {run.example.id: run.example for run in experiment.runs.values()}
        self.judged = experiment.judged(name)
        self.versions = {result.version for results in self.judged.values() for result in results}
        self.crashes = crash_rates(experiment)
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

    def labels(self, id: str) -> str:
        return ", ".join(sorted({result.label or "" for result in self.judged.get(id, ())}))

    def pass_rate(self, id: str) -> float | None:
        """Over the example's repetitions."""
        return mean([result.passed for result in self.judged.get(id, ())])


class Pairing:
    """Which examples of two experiments can be compared by one evaluator."""

    def __init__(self, before: Experiment, after: Experiment, name: str) -> None:
        self.name, self.direction = name, after.directions[name]
        self.worst = worst_score([*_scores(before, name), *_scores(after, name)], self.direction)
        self.old, self.new = old, new = PairedSide(before, name, self.worst), PairedSide(after, name, self.worst)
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


def crash_rates(experiment: Experiment) -> dict[str, float]:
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
