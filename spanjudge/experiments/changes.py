"""How each example fared from one experiment to another. Any fall in a score counts, whether or not it still passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from spanjudge.experiments.database import to_json
from spanjudge.experiments.pairing import ROUNDING, Pairing, crash_rates
from spanjudge.experiments.runs import Run
from spanjudge.experiments.stored import Experiment

Kind = Literal["worse", "better", "changed"]

CRASH_SIZE = 2  # more than any score can move, as scores are scaled to a range of 1


@dataclass(frozen=True)
class ExampleChange:
    """One that is worse in any way is `worse`. It is `changed` if nothing says which side is the better."""

    example_id: str
    kind: Kind
    size: float  # of its largest move in that direction
    reason: str  # that move, in words


def preference_name(before: Experiment) -> str:
    """That of the results which say whether a judge preferred a run to its counterpart in this experiment."""
    return f"preference_over_{before.id}"


def runs_by_example(experiment: Experiment) -> dict[str, list[Run]]:
    found: dict[str, list[Run]] = {}
    for run in experiment.runs.values():
        found.setdefault(run.example.id, []).append(run)
    return found


def changed_examples(before: Experiment, after: Experiment, pairings: Sequence[Pairing]) -> list[ExampleChange]:
    """Of the examples that both have, those that differ at all."""
    old, new = runs_by_example(before), runs_by_example(after)
    old_crashes, new_crashes = crash_rates(before), crash_rates(after)
    scales = [_scale(pairing) for pairing in pairings]

    def moves(id: str) -> Iterator[tuple[float, str]]:
        """Each as a gain, which is 0 where it is neither good nor bad."""
        if more := new_crashes.get(id, 0) - old_crashes.get(id, 0):
            how = "now crashes" if id not in old_crashes else "crashes more often"
            fixed = "no longer crashes" if id not in new_crashes else "crashes less often"
            yield (-CRASH_SIZE - more, how) if more > 0 else (CRASH_SIZE - more, fixed)
        for pairing, scale in zip(pairings, scales, strict=True):
            yield from _by_evaluator(pairing, id, scale)
        votes = [getattr(run.results.get(preference_name(before)), "label", None) for run in new[id]]
        if lead := (votes.count("win") - votes.count("loss")) / len(votes):
            yield lead / 2, f"the judge prefers the {'new' if lead > 0 else 'old'} output"
        if _outcomes(old[id]) != _outcomes(new[id]):
            yield 0, "the output differs"

    changes = []
    for id in new:
        if id in old and (found := [*moves(id)]):
            worst, best = (pick(found, key=lambda move: move[0]) for pick in (min, max))
            gain, reason = worst if worst[0] < 0 else best
            kind: Kind = "worse" if gain < 0 else "better" if gain > 0 else "changed"
            changes.append(ExampleChange(id, kind, abs(gain), reason))
    return sorted(changes, key=lambda each: (("worse", "better", "changed").index(each.kind), -each.size))


def _by_evaluator(pairing: Pairing, id: str, scale: float) -> Iterator[tuple[float, str]]:
    sides = (pairing.old, pairing.new)
    old, new = (side.scores.get(id) for side in sides)
    is_judged = [id in side.judged for side in sides]
    if old is not None and new is not None:
        if abs(new - old) > ROUNDING * scale:
            gain = 0 if pairing.direction == "neutral" else pairing.gain(new - old) / scale
            yield gain, f"{pairing.name} went from {old:.3g} to {new:.3g}"
    elif all(is_judged):
        labels = [side.labels(id) for side in sides]
        passed_before, passed_after = (side.pass_rate(id) for side in sides)
        gain = 0 if passed_before is None or passed_after is None else passed_after - passed_before
        if gain or labels[0] != labels[1]:
            yield gain, f"{pairing.name} went from {labels[0]:.60} to {labels[1]:.60}"
    elif any(is_judged):
        yield 0, f"{pairing.name} has a result on one side only"


def _scale(pairing: Pairing) -> float:
    """The range of its scores, so that a count of tokens does not outweigh a verdict."""
    scores = [0, 1, *pairing.old.scores.values(), *pairing.new.scores.values()]
    return max(scores) - min(scores)


def _outcomes(runs: Sequence[Run]) -> set[tuple[str, str | None]]:
    return {(to_json(run.output, sort_keys=True), run.error) for run in runs}
