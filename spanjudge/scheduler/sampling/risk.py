"""Predicts which targets will fail, and shares a mean rate out among them. Pure functions of arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from spanjudge.evaluators.learning import logistic
from spanjudge.evaluators.learning.features import FOLDS
from spanjudge.evaluators.learning.logistic import Array, Matrix

MIN_OF_EACH = 8  # failures and passes to learn from
SKILL_Z = 1.5  # by how many standard errors its predictions must beat a constant's, on results that it did not see
# A probability grows with a power of the risk. A half gives the narrowest interval, and more finds more failures.
POWERS = (0.7, 0.5, 0.25)
DIGITS = 4


@dataclass(frozen=True)
class RiskModel:
    """One regression for each fold of the targets, fitted to the other folds."""

    fits: Array

    @classmethod
    def fit(cls, rows: Matrix, failed: Array, folds: Array) -> Self | None:
        """None unless the features are seen to predict failure."""
        if min(failed.sum(), (~failed).sum()) < MIN_OF_EACH or len(np.unique(folds)) < FOLDS:
            return None
        model = cls(logistic.fits_without(rows, failed, folds))
        risks, share = np.clip(model.risks(rows, folds), 1e-6, 1 - 1e-6), failed.mean()
        gains = np.log(np.where(failed, risks / share, (1 - risks) / (1 - share)))
        return model if gains.mean() > SKILL_Z * gains.std() / np.sqrt(len(gains)) else None

    def risks(self, rows: Matrix, folds: Array) -> Array:
        return logistic.chance(logistic.held_out_odds(rows, self.fits, folds))


def probabilities(risks: Array, least: Array, rate: float) -> Array:
    """A probability for each target, from its `least` up to 1, with a mean of `rate` if that leaves any to share out.

    They are equal where following the risks would widen the interval, as it does when failures are common.
    """
    shares = (_filled(np.maximum(risks, 1e-6) ** power, least, rate) for power in POWERS)
    even = _filled(np.ones(len(risks)), least, rate)
    return next((each for each in shares if _variance(risks, each) < 0.95 * _variance(risks, even)), even)


def _filled(sizes: Array, least: Array, rate: float) -> Array:
    """In proportion to the sizes, where that is within bounds."""
    low, high = np.log(1e-12), np.log(1e7)
    for _ in range(32):
        middle = (low + high) / 2
        low, high = (middle, high) if np.clip(np.exp(middle) * sizes, least, 1).mean() < rate else (low, middle)
    found = np.clip(np.exp(high) * sizes, least, 1)
    scale = 10 ** (DIGITS - 1 - np.floor(np.log10(found)))
    return np.asarray(np.round(found * scale) / scale)


def _variance(risks: Array, chances: Array) -> float:
    """Of the calibrated estimate of the failure rate, times the number of targets, if the risks are right."""
    extra = 1 / chances - 1
    typical = extra @ risks / extra.sum() if extra.any() else 0
    return float(np.mean(extra * (risks * (1 - risks) + (risks - typical) ** 2)) + risks.mean() * (1 - risks.mean()))
