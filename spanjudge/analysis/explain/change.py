"""When the mean changed, and how much of the change each slice accounts for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from spanjudge.analysis.explain.conditions import MIN_TRACES
from spanjudge.analysis.explain.evidence import Mask, Scores, evidence, evidence_for

# Evidence, as log likelihood ratios. Set by simulation: a steady mean shows a change in about 1% of runs.
CHANGE_EVIDENCE = 7.5  # at the best of all moments
STEP_EVIDENCE = 3.3  # at a moment that is given
MOVED_EVIDENCE = 1.0  # that the whole mean went the same way as a slice that has clearly changed
MIN_TRACES_A_SIDE = 10

Kind = Literal["rate", "mix"]


@dataclass(frozen=True)
class Contribution:
    kind: Kind
    share: float


def find_change(scores: Scores, slices: Sequence[Mask]) -> float | None:
    """The first time after the clearest change, if the mean changed.

    A slice's failures are far less noisy than all failures, so they can show a change that the whole only hints at,
    and they place it better.
    """
    order = np.argsort(scores.time, kind="stable")
    scores, slices = scores[order], [members[order] for members in slices]
    splits = np.flatnonzero(np.diff(scores.time)) + 1
    splits = splits[(splits >= MIN_TRACES_A_SIDE) & (splits <= len(order) - MIN_TRACES_A_SIDE)]
    if not len(splits):
        return None

    def worse_from_each_split(counting: Mask | bool) -> np.ndarray:
        sums = np.cumsum(scores.moments(counting=counting), axis=0)
        return evidence(sums[-1] - sums[splits - 1], sums[-1]) / _dispersion(scores, counting)

    overall = worse_from_each_split(True)
    strength = np.abs(overall)
    for members in slices:
        own = worse_from_each_split(members)
        strength = np.maximum(strength, np.where(overall * np.sign(own) >= MOVED_EVIDENCE, np.abs(own), 0))
    best = int(strength.argmax())
    needed = CHANGE_EVIDENCE if len(splits) > 1 else STEP_EVIDENCE
    return float(scores.time[splits[best]]) if strength[best] >= needed else None


def contribution(scores: Scores, members: Mask, background: Mask, after: Mask) -> Contribution | None:
    """A slice's part in a change, if it has one. `background` is the traces that are in no slice.

    What a slice adds to the failure rate is its size times its excess over the background. The change in that is the
    change of its excess at its new size (`rate`) plus the change of its size at its old excess (`mix`).
    """
    change = scores.rate(after) - scores.rate(~after)
    own = evidence_for(after, scores.moments(counting=members)) / _dispersion(scores, members)
    size_before, size_after = (
        scores.weight[members & side].sum() / scores.weight[side].sum() for side in (~after, after)
    )
    excess_before, excess_after = (
        scores.rate(members & side) - scores.rate(background & side) for side in (~after, after)
    )
    share = (size_after * excess_after - size_before * excess_before) / change
    if own * np.sign(change) < STEP_EVIDENCE or share <= 0:
        return None
    mix = (size_after - size_before) * excess_before / change
    return Contribution("mix" if on_both_sides(members, after) and mix > share / 2 else "rate", min(float(share), 1.0))


def on_both_sides(members: Mask, after: Mask) -> bool:
    """Whether the slice can be compared with itself. One that is new is simply worse than the rest."""
    return bool(min((members & after).sum(), (members & ~after).sum()) >= MIN_TRACES)


def share_of_failures(scores: Scores, members: Mask) -> float:
    failures = scores.weight * scores.failure
    return float(failures[members].sum() / failures.sum())


def _dispersion(scores: Scores, counting: Mask | bool) -> float:
    return Scores(scores.failure * counting, scores.weight, scores.cluster, scores.time).dispersion()
