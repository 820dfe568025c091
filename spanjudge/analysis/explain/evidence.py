"""How strongly weighted scores say that one group fails more often than another, as a log likelihood ratio.

A sample that favours likely failures has light failures and heavy passes. So each group's failures and passes are
counted apart, each as the number of equally weighted ones that they are worth. With equal weights this is the G-test.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# The columns of a table of moments, which has a row for each trace and is added up over a group.
FAILED, FAILED_SQUARES, PASSED, PASSED_SQUARES, COUNT = range(5)
_TINY = 1e-9


@dataclass(frozen=True)
class Scores:
    """One entry for each scored trace (or session). `failure` is 1 for the worst score and 0 for the best."""

    failure: Floats
    weight: Floats
    cluster: NDArray[np.intp]  # traces that may fail together, as those of one session do, share a number
    time: Floats  # or, when two values are compared, 0 for the first and 1 for the second

    def __getitem__(self, rows: Mask | NDArray[np.intp]) -> "Scores":
        return Scores(self.failure[rows], self.weight[rows], self.cluster[rows], self.time[rows])

    def moments(self, *, counting: Mask | bool = True) -> Floats:
        """With `counting`, only the failures of those traces count as failures."""
        failure, weight = self.failure * counting, self.weight
        failed, passed = weight * failure, weight * (1 - failure)
        return np.column_stack([failed, failed * weight, passed, passed * weight, np.ones_like(weight)])

    def rate(self, rows: Mask) -> float:
        total = self.weight[rows].sum()
        return float(self.weight[rows] @ self.failure[rows] / total) if total else 0.0

    def dispersion(self) -> float:
        """How much more the mean varies than that of independent passes and failures would."""
        expected = np.average(self.failure, weights=self.weight)
        residual = self.weight * (self.failure - expected)
        # What the same scores would give if each were drawn as a 0 or a 1.
        binomial = self.weight**2 @ (self.failure * (1 - expected) ** 2 + (1 - self.failure) * expected**2)
        clustered = max((np.bincount(self.cluster, residual) ** 2).sum(), residual @ residual)
        return float(max(clustered / binomial, 0.02)) if binomial > _TINY else 1.0


def evidence(group: Floats, whole: Floats) -> Floats:
    """For sums of moments: positive where a group fails more often than the rest of the whole, else negative."""
    usual_failure = whole[FAILED_SQUARES] / max(whole[FAILED], _TINY) or 1.0
    usual_pass = whole[PASSED_SQUARES] / max(whole[PASSED], _TINY) or 1.0
    sides = []
    for sums in (group, np.maximum(whole - group, 0)):
        # One imagined score of the usual weight stands for the heavy ones that a small group may have missed.
        failure_weight = (sums[..., FAILED_SQUARES] + usual_failure**2) / (sums[..., FAILED] + usual_failure)
        pass_weight = (sums[..., PASSED_SQUARES] + usual_pass**2) / (sums[..., PASSED] + usual_pass)
        sides.append(
            (sums[..., FAILED] / failure_weight, sums[..., PASSED] / pass_weight, pass_weight / failure_weight)
        )

    # The odds of failing that fit both sides best solve a quadratic. `tilt` turns them into the odds in the sample.
    (failed_in, passed_in, tilt_in), (failed_out, passed_out, tilt_out) = sides
    failed = failed_in + failed_out
    a = tilt_in * tilt_out * (passed_in + passed_out)
    b = (passed_in - failed_out) * tilt_in + (passed_out - failed_in) * tilt_out
    odds = np.clip(2 * failed / np.maximum(b + np.sqrt(b * b + 4 * a * failed), _TINY), _TINY, 1 / _TINY)

    def deviance(failures: Floats, passes: Floats, tilt: Floats) -> Floats:
        expected_passes = np.maximum(failures + passes, _TINY) / (1 + odds * tilt)
        return np.asarray(
            xlogy(failures, failures / (expected_passes * odds * tilt)) + xlogy(passes, passes / expected_passes)
        )

    direction = np.sign(failed_in * passed_out * tilt_out - failed_out * passed_in * tilt_in)
    return np.asarray(direction * (deviance(*sides[0]) + deviance(*sides[1])))


def evidence_for(rows: Mask, moments: Floats, among: Mask | None = None) -> float:
    """That these rows fail more often than the others, of all or of those `among`."""
    among = np.ones_like(rows) if among is None else among
    return float(evidence(moments[rows & among].sum(axis=0), moments[among].sum(axis=0)))
