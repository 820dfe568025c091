"""Decide when a score is worse than a threshold or than its own past, and when it has recovered.

Both rules take `buckets`, the trailing history (a day, say) as `Sums` per five minutes, keyed by start time.
Empty buckets may be left out, the newest may still be filling, and a cluster belongs to one bucket. For an error
rate, use `Sums.of_counts(errors, attempts)` and "minimize". The rules allow for being asked every minute.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from spanjudge.analysis.statistics import Sums, weighted_mean

Aim = Literal["maximize", "minimize"]  # an evaluator's direction, where it has one

# Evidence, in standard errors. Set by simulation: a score right at its limit fires once in several months.
FIRE_Z = 4.2
CLEAR_Z = 3.5
FADED_Z = 1.0
# Gaps, in standard deviations of one score. At high volume any drift is significant, but a small one is no incident.
SMALLEST_SHIFT = 0.1
RECOVERY_GAP = 0.15
MIN_BASELINE_CLUSTERS = 30
WINDOW_GROWTH = 1.3
SHORT_WINDOW_BUCKETS = 24


@dataclass(frozen=True, slots=True)
class AlertState:
    """What an alert remembers. It changes only on firing and on clearing: store it then. Start with `AlertState()`.

    `since` is the bucket in which the incident or the recovery began, so that one incident cannot fire twice.
    `expected` is the threshold, or the baseline's mean before the incident, and `normal` is the level to come back
    to. Both are fixed on firing, so an incident cannot become its own baseline. `n` and `mean` describe the scores
    that caused the change.
    """

    firing: bool = False
    since: float = 0
    expected: float = 0.0
    normal: float = 0.0
    n: int = 0
    mean: float = 0.0


def check_threshold(state: AlertState, buckets: Mapping[int, Sums], *, threshold: float, direction: Aim) -> AlertState:
    """Return the next state of an alert on a mean that is worse than `threshold`."""
    history = _History(buckets, direction)
    if state.firing:
        return history.recovery(state) or state
    incidents = [
        (z, AlertState(True, start, threshold, threshold, recent.n, recent.mean))
        for start, recent, _ in history.windows(state.since)
        if (z := history.z_worse(recent, threshold)) >= history.z_to_fire(start)
    ]
    return history.clearest_ongoing(incidents) or state


def check_baseline(state: AlertState, buckets: Mapping[int, Sums], *, direction: Aim) -> AlertState:
    """Return the next state of an alert on recent scores that are worse than all the buckets before them."""
    history = _History(buckets, direction)
    if state.firing:
        return history.recovery(state) or state
    incidents = [
        (z, AlertState(True, start, earlier.mean, history.worst_plausible(earlier), recent.n, recent.mean))
        for start, recent, earlier in history.windows(state.since)
        if earlier.clusters >= MIN_BASELINE_CLUSTERS
        and (z := history.z_shift(recent, earlier)) >= history.z_to_fire(start)
    ]
    return history.clearest_ongoing(incidents) or state


class _History:
    """The buckets of one look. The whole history tells how scores spread, which a short window cannot."""

    def __init__(self, buckets: Mapping[int, Sums], direction: Aim) -> None:
        self.starts = sorted(start for start, sums in buckets.items() if sums.n)
        ordered = [buckets[start] for start in self.starts]
        self.before = list(accumulate(ordered, initial=Sums()))
        self.latest = list(accumulate(reversed(ordered), initial=Sums()))
        self.worse = 1 if direction == "minimize" else -1
        self.total = self.before[-1]
        self.variance = self.total.variance if ordered else 0.0
        self.binomial = self.total.zero_one or (self.total.bounded and not self.variance)

    def windows(self, since: float) -> Iterator[tuple[int, Sums, Sums]]:
        """Yield the start, the scores and the earlier scores of ever longer windows, the last reaching to `since`."""
        length, longest = 0, self._buckets_since(since)
        while length < longest:
            length = min(max(length + 1, int(length * WINDOW_GROWTH)), longest)
            yield self.starts[-length], self.latest[length], self.before[-length - 1]

    def z_to_fire(self, start: int) -> float:
        """Short windows get many more chances to be unlucky, so they need more evidence."""
        chances = max(SHORT_WINDOW_BUCKETS / self._buckets_since(start), 1)
        return math.sqrt(FIRE_Z**2 + 3 * math.log(chances))

    def clearest_ongoing(self, incidents: list[tuple[float, AlertState]]) -> AlertState | None:
        ranked = sorted(incidents, key=lambda incident: -incident[0])
        return next((state for _, state in ranked if not self.recovery(state)), None)

    def recovery(self, state: AlertState) -> AlertState | None:
        """Return the cleared state if the incident is over. Silence is not recovery."""
        windows = list(self.windows(state.since))
        if not windows:
            return None
        incident = windows[-1][1]
        # Scores that return exactly to normal never prove better than normal, so they are tested against a level
        # a little worse: the incident's own, if that is nearer.
        gap = min(RECOVERY_GAP * self.deviation(state.normal), self.worse * (incident.mean - state.normal))
        still_bad = state.normal + self.worse * max(gap, 0)
        for start, recent, _ in windows:
            if self.worse * (recent.mean - state.normal) <= 0 and self.z_worse(recent, still_bad) <= -CLEAR_Z:
                return AlertState(False, start, state.expected, state.normal, recent.n, recent.mean)
        if self.z_worse(incident, state.normal) < FADED_Z:
            return AlertState(False, self.starts[-1], state.expected, state.normal, incident.n, incident.mean)
        return None

    def z_worse(self, scores: Sums, level: float) -> float:
        """By how many standard errors the scores are worse than `level`; negative when they are better."""
        return math.copysign(self._z(self._deviance(scores, level)), self.worse * (scores.mean - level))

    def z_shift(self, recent: Sums, earlier: Sums) -> float:
        """By how many standard errors recent scores are worse than earlier ones; 0 unless by enough to matter."""
        if self.worse * (recent.mean - earlier.mean) <= SMALLEST_SHIFT * self.deviation(earlier.mean):
            return 0.0
        share = self._precision(recent) / (self._precision(recent) + self._precision(earlier))
        common = earlier.mean + share * (recent.mean - earlier.mean)
        return self._z(self._deviance(recent, common) + self._deviance(earlier, common))

    def worst_plausible(self, scores: Sums) -> float:
        """The bad end of a baseline's interval: a baseline that was lucky must not make recovery impossible."""
        estimate = weighted_mean(scores)
        if estimate is None or estimate.low is None or estimate.high is None:
            return scores.mean
        return estimate.high if self.worse > 0 else estimate.low

    def deviation(self, level: float) -> float:
        """The standard deviation of one score."""
        if self.binomial:
            return math.sqrt(max(level * (1 - level), 0.01))
        return math.sqrt(self.variance * self.total.effective_clusters)

    def _buckets_since(self, start: float) -> int:
        return len(self.starts) - bisect_left(self.starts, start)

    def _precision(self, scores: Sums) -> float:
        """The effective sample size, or 1 / variance: the window's own or what the history suggests, if less."""
        share = scores.effective_clusters / self.total.effective_clusters
        if not self.binomial:
            return 1 / max(scores.variance, self.variance / share)
        if self.total.independent_trials:
            return scores.effective_clusters
        return min(scores.effective_n, self.total.effective_n * share)

    def _deviance(self, scores: Sums, level: float) -> float:
        """Twice the log likelihood ratio of the scores' own mean against `level`."""
        if self.binomial and 0 <= level <= 1:
            return 2 * self._precision(scores) * _divergence(scores.mean, level)
        if self.binomial or not self.variance:  # all scores lie to one side, on a scale unknown: a sign test
            return 2 * scores.effective_clusters * math.log(2) * (scores.mean != level)
        return self._precision(scores) * (scores.mean - level) ** 2

    def _z(self, deviance: float) -> float:
        if self.variance and not self.total.independent_trials:
            # An estimated spread has Student's heavy tails; this maps them onto the normal's.
            freedom = self.total.degrees_of_freedom
            deviance = freedom * math.log1p(deviance / freedom)
        return math.sqrt(max(deviance, 0))


def _divergence(share: float, level: float) -> float:
    """Kullback-Leibler divergence of two rates; unlike a squared distance, it holds for rare failures."""
    level = min(max(level, 1e-9), 1 - 1e-9)
    return sum(p * math.log(p / q) for p, q in ((share, level), (1 - share, 1 - level)) if p > 0)
