"""Logistic regression on rows of features. The same rows always give the same model."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from spanjudge.evaluators.learning.features import BUCKETS, FOLDS, Features

# Ridge penalties: on a measure's weight per standard deviation, and on a bucket's.
MEASURE_PENALTY, BUCKET_PENALTY = 15.0, 1.0

Matrix = Any  # a sparse row for each target: 1, its measures and its buckets
Array = np.ndarray


def matrix(rows: Sequence[Features]) -> Matrix:
    from scipy import sparse  # most processes never learn, and are spared its memory

    sizes = np.array([len(row.buckets) for row in rows])
    buckets = np.fromiter(itertools.chain.from_iterable(row.buckets for row in rows), np.int32)
    values = np.repeat(1 / np.sqrt(np.maximum(sizes, 1)), sizes)
    words = sparse.csr_array((values, buckets, np.append(0, sizes.cumsum())), shape=(len(rows), BUCKETS))
    return sparse.hstack([sparse.csr_array(np.array([[1, *row.measures] for row in rows])), words], format="csr")


def fit(rows: Matrix, is_true: Array) -> Array:
    """A coefficient for each column: `rows @ coefficients` is the log odds that a row is true."""
    from scipy.optimize import minimize

    measures, words = rows[:, :-BUCKETS].toarray(), rows[:, -BUCKETS:]
    size, by_word = measures.shape[1], words.T.tocsr()
    centre, spread = np.append(0, measures[:, 1:].mean(0)), measures.std(0)
    spread[spread < 1e-9] = 1
    measures = (measures - centre) / spread
    penalty = np.concatenate([[0.01], np.full(size - 1, MEASURE_PENALTY), np.full(BUCKETS, BUCKET_PENALTY)])
    # The measures are strongly correlated, and the search takes far fewer steps along axes on which they are not.
    axes = np.linalg.inv(np.linalg.cholesky(measures.T @ measures / 20 + np.diag(penalty[:size]))).T

    def coefficients(point: Array) -> Array:
        return np.concatenate([axes @ point[:size], point[size:]])

    def loss(point: Array) -> tuple[float, Array]:
        found = coefficients(point)
        odds = measures @ found[:size] + words @ found[size:]
        errors = chance(odds) - is_true
        slope = np.concatenate([errors @ measures, by_word @ errors]) + penalty * found
        value = np.logaddexp(0, odds).sum() - is_true @ odds + penalty @ found**2 / 2
        return value, np.concatenate([slope[:size] @ axes, slope[size:]])

    best = coefficients(minimize(loss, np.zeros(len(penalty)), jac=True, method="L-BFGS-B", options={"ftol": 1e-5}).x)
    best[:size] /= spread
    best[0] -= best[:size] @ centre
    return best


def fits_without(rows: Matrix, is_true: Array, folds: Array) -> Array:
    """For each of the `FOLDS`, the coefficients of a model that saw no row of that fold."""
    return np.array([fit(rows[folds != fold], is_true[folds != fold]) for fold in range(FOLDS)])


def held_out_odds(rows: Matrix, fits: Array, folds: Array) -> Array:
    """Each row's log odds by the model that did not see its fold."""
    return np.asarray((rows @ fits.T)[np.arange(len(folds)), folds])


def chance(odds: Array) -> Array:
    return np.asarray((1 + np.tanh(odds / 2)) / 2)
