"""Means, differences and agreement with 95% intervals. Pure functions; with nothing to go on they return None.

An interval is for the process behind the scores, not for the stored rows, so it has width at 100% sampling too.
"""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from spanjudge.errors import SpanjudgeError

Label = TypeVar("Label", bound=Hashable)
PairTest = Callable[[Label, Label], bool]

Z_95 = 1.959963984540054
MIN_TO_CALIBRATE = 30  # effective scores; with fewer, the slopes are mostly noise
# Set by simulation. Adaptive weights are bounded, and the usual 3.84 imagined scores made 95% intervals cover 99%.
IMAGINED_IF_CALIBRATED = 0.75
MIN_LABELS = 30
MIN_LABELS_PER_VERDICT = 5


@dataclass(frozen=True, slots=True)
class Estimate:
    """A mean of `n` values and its 95% interval. The ends are None when the values say nothing about their spread."""

    n: int
    mean: float
    low: float | None
    high: float | None


class Design(NamedTuple):
    """Sums over the targets that had a chance, and over those that were sampled, with a score or without."""

    targets: float
    weights: float
    probabilities: float
    sampled: float
    sampled_w: float
    sampled_ww: float
    sampled_probabilities: float


@dataclass(frozen=True, slots=True)
class Sums:
    """All that a weighted, clustered mean needs. `Sums()` is no scores, and `+` joins sets that share no cluster.

    A cluster is the sampled unit (trace or session) and a weight is 1 / sample rate. Within a cluster, `w` sums the
    weights and `y` the weighted scores. `ww`, `wy` and `yy` sum their products over the clusters, and
    `row_ww` sums the squares of the rows' own weights.

    For a label's share, the score is 1 where the row has that label and 0 elsewhere.

    Where targets have probabilities of their own, those that were not sampled tell what the sample lacks. `unseen_ww`
    is how far `row_ww` falls short of what so much weight has on average: a few certain failures must not pass for a
    precise estimate because none of the rarely sampled targets was drawn. `shift` and `explained` are what
    `calibrated` adds to `y` and takes from the squares; they hold for these very scores, so `+` drops them.
    """

    n: int = 0
    clusters: int = 0
    w: float = 0.0
    y: float = 0.0
    ww: float = 0.0
    wy: float = 0.0
    yy: float = 0.0
    row_ww: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf
    zero_one: bool = True
    unseen_ww: float = 0.0
    shift: float = 0.0
    explained: float = 0.0

    @classmethod
    def of(cls, scores: ArrayLike, weights: ArrayLike = 1.0, *, clusters: ArrayLike | None = None) -> "Sums":
        """Sum scores. Without `clusters`, each is independent of the others."""
        score = np.asarray(scores, dtype=float)
        if not (n := score.size):
            return cls()
        w = np.broadcast_to(np.asarray(weights, dtype=float), n)
        y, row_ww = w * score, float((w * w).sum())
        if clusters is not None:
            index = np.unique(clusters, return_inverse=True)[1]
            w, y = np.bincount(index, w), np.bincount(index, y)
        total_w, total_y, ww, wy, yy = (float(each.sum()) for each in (w, y, w * w, w * y, y * y))
        lowest, highest, zero_one = float(score.min()), float(score.max()), bool(np.isin(score, (0, 1)).all())
        return cls(n, w.size, total_w, total_y, ww, wy, yy, row_ww, lowest, highest, zero_one)

    @classmethod
    def of_counts(cls, ones: int, n: int) -> "Sums":
        """Sum `n` independent, unweighted 0/1 scores, such as errors among attempts."""
        if not 0 <= ones <= n:
            raise ValueError(f"{ones} of {n} is not a share")
        if not n:
            return cls()
        return cls(n, n, n, ones, n, ones, ones, n, float(ones == n), float(ones > 0))

    def among(self, design: "Design") -> "Sums":
        """These scores, as drawn from these targets."""
        return replace(self, unseen_ww=self.w * design.weights / design.targets - self.row_ww)

    def calibrated(self, design: "Design", total: float) -> "Sums":
        """A regression estimator: it corrects for the sample's luck in two totals that are known for all targets.

        Those are their number and the sum of their probabilities. `total` is the plain sum of the scores.
        """
        if self.n > self.clusters or not self.n or self.effective_clusters < MIN_TO_CALIBRATE:
            return self
        mean, d = self.y / self.w, design
        errors = np.array([d.targets - d.sampled_w, d.probabilities - d.sampled])
        shared = d.sampled_w - d.sampled
        variances = np.array([[d.sampled_ww - d.sampled_w, shared], [shared, d.sampled - d.sampled_probabilities]])
        with_scores = np.array([self.wy - mean * self.ww, mean * self.n - total])
        scale = np.sqrt(np.maximum(variances.diagonal(), 1e-12))
        slopes = np.linalg.pinv(variances / np.outer(scale, scale), 1e-6) @ (with_scores / scale) / scale
        return replace(self, shift=float(slopes @ errors), explained=float(slopes @ with_scores))

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            self.n + other.n,
            self.clusters + other.clusters,
            self.w + other.w,
            self.y + other.y,
            self.ww + other.ww,
            self.wy + other.wy,
            self.yy + other.yy,
            self.row_ww + other.row_ww,
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.zero_one and other.zero_one,
            self.unseen_ww + other.unseen_ww,
        )

    @property
    def mean(self) -> float:
        """The weighted mean, kept within the scores despite rounding. Needs at least one score."""
        return min(max((self.y + self.shift) / self.w, self.lowest), self.highest)

    @property
    def bounded(self) -> bool:
        """Whether every score is within [0, 1]."""
        return self.lowest >= 0 and self.highest <= 1

    @property
    def variance(self) -> float:
        """The cluster-robust variance of the mean; 0 when the clusters do not differ or there is only one."""
        mean = self.y / self.w
        squares = self.yy - 2 * mean * self.wy + mean**2 * self.ww - self.explained
        if self.clusters < 2 or self.lowest == self.highest or squares <= 1e-13 * self.yy:  # what rounding leaves
            return 0.0
        return squares / self.w**2 * (1 + self._unseen / self.ww) * (1 + 1 / self.degrees_of_freedom)

    @property
    def independent_trials(self) -> bool:
        """Whether these are 0/1 scores, one to a cluster, so that their spread follows from their mean."""
        return self.zero_one and self.n == self.clusters

    @property
    def effective_clusters(self) -> float:
        """How many clusters of equal weight these are worth."""
        return self.w**2 / (self.ww + self._unseen)

    @property
    def _unseen(self) -> float:
        return max(self.unseen_ww, 0.0)

    @property
    def degrees_of_freedom(self) -> float:
        return max(self.effective_clusters - 1, 1.0)

    @property
    def effective_n(self) -> float:
        """For scores within [0, 1]: how many independent, unweighted 0/1 scores would give as precise a mean."""
        variance = self.variance
        if not variance:
            return self.effective_clusters  # nothing shows that a cluster is worth more than one score
        if self.independent_trials:
            variance /= 1 + 1 / self.degrees_of_freedom  # the spread is known, not estimated
        # Rare failures that happen to miss the heavy rows would make the sample look better than its weights allow,
        # so a few imagined scores pull the size towards Kish's, which depends on the weights alone.
        kish = self.w**2 / (self.row_ww + self._unseen)
        imagined = (IMAGINED_IF_CALIBRATED if self.explained else Z_95**2) / kish if self.zero_one else 0.0
        return (self.mean * (1 - self.mean) + imagined) / (variance + imagined / kish)


def weighted_mean(sums: Sums) -> Estimate | None:
    """Estimate a mean: Wilson's interval on the effective sample size for scores within [0, 1], else Student's."""
    if not sums.n:
        return None
    if sums.bounded:
        spread_is_estimated = sums.variance and not sums.independent_trials
        quantile = _t_95(sums.degrees_of_freedom) if spread_is_estimated else Z_95
        return Estimate(sums.n, sums.mean, *_wilson(sums.mean, sums.effective_n, quantile))
    return _student(sums)


def paired_difference(before: Sequence[float], after: Sequence[float], weights: ArrayLike = 1.0) -> Estimate | None:
    """Estimate the mean of `after - before` over the same cases. Average a case's repetitions first."""
    if len(before) != len(after):
        raise ValueError(f"cannot pair {len(before)} scores with {len(after)}")
    changes = np.asarray(after, dtype=float) - np.asarray(before, dtype=float)
    sums, scores = Sums.of(changes, weights), Sums.of(before) + Sums.of(after)
    if not sums.n:
        return None
    if not scores.bounded:
        return _student(sums)
    if scores.zero_one or not sums.variance:
        # Bonett and Price's interval: one imagined flip each way keeps it honest when few cases flip, or none.
        padded = np.append(changes, [-1, 1])
        w = np.append(np.broadcast_to(weights, sums.n) * sums.w / sums.ww, [1, 1])  # they sum to the effective size
        centre = float(np.average(padded, weights=w))
        margin = Z_95 * float(np.linalg.norm(w * (padded - centre))) / float(w.sum())
    else:
        centre, margin = sums.mean, _t_95(sums.degrees_of_freedom) * math.sqrt(sums.variance)
    return Estimate(sums.n, sums.mean, max(centre - margin, -1.0), min(centre + margin, 1.0))


@dataclass(frozen=True)
class Confusion(Generic[Label]):
    """How often each (expected, predicted) pair of labels occurred. A ratio with no denominator is None.

    If the examples were sampled unequally, `weights` has the sum of each pair's weights and of their squares. Every
    ratio is then weighted.
    """

    counts: Mapping[tuple[Label, Label], int]
    weights: Mapping[tuple[Label, Label], tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, expected: Iterable[Label], predicted: Iterable[Label]) -> "Confusion[Label]":
        return cls(Counter(zip(expected, predicted, strict=True)))

    @classmethod
    def summed(cls, cells: Iterable[tuple[tuple[Label, Label], int, float, float]]) -> "Confusion[Label]":
        """From pairs of labels, each with a count and the sums of its weights and of their squares."""
        counts: Counter[tuple[Label, Label]] = Counter()
        weights: dict[tuple[Label, Label], tuple[float, float]] = {}
        for pair, n, w, ww in cells:
            before = weights.get(pair, (0, 0))
            counts[pair], weights[pair] = counts[pair] + n, (before[0] + w, before[1] + ww)
        return cls(counts, weights)

    @property
    def n(self) -> int:
        return sum(self.counts.values())

    @property
    def labels(self) -> list[Label]:
        """Every label on either side, in the order of their text."""
        return sorted({label for pair in self.counts for label in pair}, key=str)

    def count(self, expected: Label, predicted: Label) -> int:
        return self.counts.get((expected, predicted), 0)

    def times_predicted(self, label: Label) -> int:
        return sum(count for (_, predicted), count in self.counts.items() if predicted == label)

    def share(self, counts: PairTest[Label], among: PairTest[Label] = lambda *_: True) -> Sums:
        """Of the examples whose expected and predicted labels pass `among`, the share that also pass `counts`."""
        total = Sums()
        for pair, n in self.counts.items():
            if n and among(*pair):
                (w, ww), y = self.weights.get(pair, (n, n)), float(counts(*pair))
                total += Sums(n, n, w, y * w, ww, y * ww, y * ww, ww, y, y)
        return total

    @property
    def accuracy(self) -> Estimate | None:
        return weighted_mean(self.share(operator.eq))

    def precision(self, label: Label) -> float | None:
        agreed = self.share(operator.eq, lambda _, predicted: predicted == label)
        return _ratio(agreed.y, agreed.w)

    def recall(self, label: Label) -> float | None:
        agreed = self.share(operator.eq, lambda expected, _: expected == label)
        return _ratio(agreed.y, agreed.w)

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa: 1 is full agreement and 0 is chance. None when both sides only ever give the same label."""
        expected: dict[Label, float] = defaultdict(float)
        for pair, n in self.counts.items():
            expected[pair[0]] += self.weights.get(pair, (n, n))[0]
        chance = sum(expected[pair[1]] * self.weights.get(pair, (n, n))[0] for pair, n in self.counts.items())
        agreed = self.share(operator.eq)
        return _ratio(agreed.w * agreed.y - chance, agreed.w * agreed.w - chance)


class CannotCorrect(SpanjudgeError):
    """People's labels do not support a corrected rate. The message says what is missing."""


def corrected_rate(judged: Estimate, confusion: Confusion[Label], label: Label) -> Estimate:
    """Estimate how often people would give `label`, from `judged`, the share to which the judge gave it.

    `confusion` has people's labels (expected) and the judge's (predicted) for a random subsample of the same
    targets. This is Tenenbein's double sampling: the share that people confirm where the judge gave the label, and
    the share they find where it did not, weighted by `judged`. The interval joins those of the three shares (MOVER).
    """
    if judged.low is None or judged.high is None or not 0 <= judged.mean <= 1:
        raise ValueError("only a share can be corrected for judge error")
    _check_labels(judged.low, judged.high, confusion, label)
    given = confusion.share(lambda people, _: people == label, lambda _, judge: judge == label)
    others = confusion.share(lambda people, _: people == label, lambda _, judge: judge != label)
    confirmed, missed = given.mean, others.mean
    rate = judged.mean * confirmed + (1 - judged.mean) * missed
    # How far the rate moves when one share goes to either end of its interval.
    moves = [
        [judged.mean * (end - confirmed) for end in _wilson(confirmed, given.effective_n)],
        [(1 - judged.mean) * (end - missed) for end in _wilson(missed, others.effective_n)],
        [(confirmed - missed) * (end - judged.mean) for end in (judged.low, judged.high)],
    ]
    down, up = math.hypot(*map(min, moves)), math.hypot(*map(max, moves))
    return Estimate(judged.n, rate, max(rate - down, 0.0), min(rate + up, 1.0))


def _check_labels(judged_low: float, judged_high: float, confusion: Confusion[Label], label: Label) -> None:
    n, given = confusion.n, confusion.times_predicted(label)
    if n < MIN_LABELS:
        raise CannotCorrect(f"a corrected rate needs people's labels on at least {MIN_LABELS} targets, and has {n}")
    if min(given, n - given) < MIN_LABELS_PER_VERDICT:
        raise CannotCorrect(
            f"the judge said {label!r} for {given} of the {n} labelled targets; a corrected rate needs at least "
            f"{MIN_LABELS_PER_VERDICT} with that label and {MIN_LABELS_PER_VERDICT} without, so label more"
        )
    said = confusion.share(lambda _, judge: judge == label)
    low, high = _wilson(said.mean, said.effective_n, quantile=4)
    if high < judged_low or low > judged_high:
        raise CannotCorrect(
            f"the labelled targets are not a random sample: the judge said {label!r} for {said.mean:.0%} of them "
            f"and for {judged_low:.0%} to {judged_high:.0%} of all targets"
        )


def _wilson(share: float, n: float, quantile: float = Z_95) -> tuple[float, float]:
    pull = quantile**2 / n
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return (centre - margin if share > 0 else 0.0), (centre + margin if share < 1 else 1.0)


def _student(sums: Sums) -> Estimate:
    if not sums.variance:
        return Estimate(sums.n, sums.mean, None, None)
    margin = _t_95(sums.degrees_of_freedom) * math.sqrt(sums.variance)
    return Estimate(sums.n, sums.mean, sums.mean - margin, sums.mean + margin)


def _t_95(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
