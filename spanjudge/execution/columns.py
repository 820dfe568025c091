"""Many cases' assessments as arrays, so that one more evaluator costs little more than its own function's calls.

Workers do not import this, since NumPy would slow their start.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, Self

import numpy as np

from spanjudge.evaluators.binding import Binding
from spanjudge.evaluators.result import Outcome
from spanjudge.execution.assess import Assessment, Cases, bound_inputs, is_done


@dataclass(frozen=True, slots=True)
class Assessments:
    """A row for each of some cases. Rows share the outcomes that are one object."""

    indexes: np.ndarray  # of the cases
    digests: np.ndarray
    picks: np.ndarray  # places in `outcomes`
    outcomes: Sequence[Outcome | None]  # None if the current result is of those very inputs

    @classmethod
    def of(cls, indexes: Sequence[int], found: Sequence[Assessment]) -> Self:
        pairs = [each or (0, None) for each in found]
        digests = np.fromiter(map(itemgetter(0), pairs), np.int64, len(pairs))
        return cls(np.fromiter(indexes, int, len(pairs)), digests, *distinct(list(map(itemgetter(1), pairs))))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        outcomes: list[Outcome | None] = []
        picks = []
        for part in parts:
            picks.append(part.picks + len(outcomes))
            outcomes += part.outcomes
        indexes, digests = [part.indexes for part in parts], [part.digests for part in parts]
        return cls(np.concatenate(indexes), np.concatenate(digests), np.concatenate(picks), outcomes)

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.indexes[rows], self.digests[rows], self.picks[rows], self.outcomes)

    def are(self, kind: type) -> np.ndarray:
        """Which rows have an outcome of this type."""
        return np.array([type(outcome) is kind for outcome in self.outcomes], bool).take(self.picks)

    def by_index(self) -> dict[int, Outcome]:
        """The new outcomes."""
        outcomes = map(self.outcomes.__getitem__, self.picks.tolist())
        return {index: each for index, each in zip(self.indexes.tolist(), outcomes, strict=True) if each is not None}


def distinct(outcomes: Sequence[Outcome | None]) -> tuple[np.ndarray, list[Outcome | None]]:
    """The `picks` and `outcomes` of rows with these outcomes."""
    identities = np.fromiter(map(id, outcomes), np.uint64, len(outcomes))
    _, firsts, picks = np.unique(identities, return_index=True, return_inverse=True)
    return picks, [outcomes[first] for first in firsts.tolist()]


class _Bound:
    """What one binding makes of some cases, for all the evaluators that have it."""

    def __init__(self, binding: Binding, cases: Cases) -> None:
        bound = [bound_inputs(binding, case) for case in cases]
        self.digests = np.fromiter(map(itemgetter(0), bound), np.int64, len(bound))
        self.inputs: list[Any] = list(map(itemgetter(1), bound))
        self.picks, self.outcomes = distinct([None if isinstance(each, dict) else each for each in self.inputs])
        self.has_inputs = np.array([outcome is None for outcome in self.outcomes], bool)[self.picks]

    @cached_property
    def first_alike(self) -> np.ndarray:
        """For each case, the first one with the same inputs."""
        _, firsts, picks = np.unique(self.digests, return_index=True, return_inverse=True)
        return firsts[picks]


class Pending:
    """Cases after binding: those that it has `settled`, and the `inputs` to evaluate for the rest.

    If the evaluator `is_pure`, its outcome depends on its inputs alone, and inputs that recur are listed once.
    """

    def __init__(self, binding: Binding, cases: Cases, *, is_pure: bool) -> None:
        if (bound := cases.bound.get(binding.key)) is None:
            bound = cases.bound[binding.key] = _Bound(binding, cases)
        done, known = np.zeros(len(cases), bool), cases.with_result
        digests = bound.digests[known].tolist()
        done[known] = [is_done(binding, cases[index], digest) for index, digest in zip(known, digests, strict=True)]
        is_open, every = bound.has_inputs & ~done, np.arange(len(cases))
        picks = np.where(done, len(bound.outcomes), bound.picks)
        self.settled = Assessments(every, bound.digests, picks, [*bound.outcomes, None])[~is_open]
        self._indexes, self._digests = every[is_open], bound.digests[is_open]
        stand_ins = (bound.first_alike if is_pure and cases.stored else every)[is_open]
        is_evaluated = np.zeros(len(cases), bool)
        is_evaluated[stand_ins] = True
        self._places = is_evaluated.cumsum()[stand_ins] - 1  # in `inputs`
        self.owners: list[int] = every[is_evaluated].tolist()  # the case of each of the inputs
        self.inputs: list[dict[str, Any]] = list(map(bound.inputs.__getitem__, self.owners))

    def spread(self, places: np.ndarray, picks: np.ndarray, outcomes: Sequence[Outcome | None]) -> Assessments:
        """The rows of all the cases that have the inputs at these places."""
        by_place = np.full(len(self.inputs), -1)
        by_place[places] = picks
        picks = by_place[self._places]
        return Assessments(self._indexes, self._digests, picks, outcomes)[picks >= 0]
