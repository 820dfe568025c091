"""How reliably a task passes when it is repeated."""

from collections.abc import Callable, Collection
from math import comb
from typing import Self

from spanjudge.errors import UsageError
from spanjudge.experiments.runs import Run

Verdicts = dict[str, list[bool]]  # by example id


class Chance(float):
    """A probability, which is the mean over `n` examples, with its 95% interval from `low` to `high`."""

    n: int
    low: float | None
    high: float | None

    @classmethod
    def of(cls, values: list[float]) -> Self | None:
        from spanjudge.analysis.statistics import Sums, weighted_mean

        if not (estimate := weighted_mean(Sums.of(values))):
            return None
        chance = cls(estimate.mean)
        chance.n, chance.low, chance.high = estimate.n, estimate.low, estimate.high
        return chance

    @property
    def mean(self) -> float:
        return float(self)

    def described(self) -> str:
        return f"{self:.3f}" + ("" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})")


def verdicts_of(runs: Collection[Run], name: str) -> Verdicts:
    """A run whose task crashed has failed. One that the evaluator could not judge says nothing."""
    verdicts: Verdicts = {}
    for run in runs:
        if (passed := False if run.crashed else getattr(run.results.get(name), "passed", None)) is not None:
            verdicts.setdefault(run.example.id, []).append(passed)
    # For an evaluator that gives no verdicts, such as a count, the crashes would be all that there is.
    crashes = sum(run.crashed for run in runs)
    return {} if sum(map(len, verdicts.values())) == crashes < len(runs) else verdicts


def all_pass(verdicts: Verdicts, k: int) -> Chance | None:
    """pass^k: the share of an example's sets of k runs in which all passed. None if no example has k verdicts."""
    return _over_examples(verdicts, k, lambda own: comb(sum(own), k) / comb(len(own), k))


def any_passes(verdicts: Verdicts, k: int) -> Chance | None:
    """pass@k."""
    return _over_examples(verdicts, k, lambda own: 1 - comb(own.count(False), k) / comb(len(own), k))


def flaky(verdicts: Verdicts) -> list[str]:
    return [id for id, own in verdicts.items() if any(own) and not all(own)]


def check_k(k: object, repetitions: int) -> None:
    if not isinstance(k, int) or not 1 <= k <= repetitions:
        raise UsageError(f"k must be a whole number from 1 to the number of repetitions, {repetitions}, not {k!r:.40}")


def _over_examples(verdicts: Verdicts, k: int, chance: Callable[[list[bool]], float]) -> Chance | None:
    return Chance.of([chance(own) for own in verdicts.values() if len(own) >= k])
