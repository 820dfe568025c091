"""What reports add up in SQL, in numpy, which is quick enough for simulations."""

import numpy as np

from spanjudge.analysis.statistics import Sums


def weighted(scores, *, weights=1.0, clusters=None):
    """Without `clusters`, each score is its own."""
    score = np.asarray(scores, dtype=float)
    weight = np.broadcast_to(np.asarray(weights, dtype=float), score.shape)
    w, y = weight, weight * score
    if clusters is not None:
        index = np.unique(clusters, return_inverse=True)[1]
        w, y = np.bincount(index, w), np.bincount(index, y)
    totals = (float(each.sum()) for each in (w, y, w * w, w * y, y * y, weight * weight))
    plain = Sums.of(score)
    return Sums(score.size, w.size, *totals, plain.lowest, plain.highest, plain.zero_one)
