"""Finds the topics among vectors, and how many there are. No setting depends on the scale of a model's cosines."""

import math

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from sklearn.decomposition import TruncatedSVD

from spanjudge.evaluators.topic_model import NO_TOPIC, UNRELATED, Matrix, likeness_to_others, sums_by, unit, weighting

NGRAM_DIMENSIONS = 128
REWORDING = 0.9  # texts this alike count once, or each template and each common question would be a topic
MOST_NEIGHBOURS = 15
CUTS_TRIED = 30
PRICE_OF_TOPICS = 0.175  # twice as many topics must have a silhouette that is 13% better
FEWEST_POINTS = 6


def cluster(vectors: Matrix, traces: np.ndarray) -> np.ndarray:
    """The topic of each distinct text, numbered from 0, or NO_TOPIC. `traces` counts the traces that have each."""
    points = _points(vectors)
    leaders, leader_of = np.unique(_leaders(points), return_inverse=True)
    points, traces = points[leaders], np.bincount(leader_of, traces)
    topics = _best_cut(points) if len(points) >= FEWEST_POINTS else np.arange(len(points))
    # One question that is asked often is a topic, even if nothing else is like it.
    apart = (traces >= max(3, traces.sum() / 100)) & (likeness_to_others(points, topics) < UNRELATED)
    topics = np.where(apart, len(points) + np.arange(len(points)), topics)
    is_kept = np.bincount(topics, traces)[topics] >= (2 if traces.sum() < 50 else 3)
    numbered = np.full(len(points), NO_TOPIC)
    numbered[is_kept] = np.unique(topics[is_kept], return_inverse=True)[1]
    return numbered[leader_of]


def gather(centres: np.ndarray, most: int) -> np.ndarray:
    """The group of each topic, numbered from 0."""
    if len(centres) <= most:
        return np.arange(len(centres))
    return _cut(_tree(unit(centres - centres.mean(axis=0))), most)


def _points(vectors: Matrix) -> np.ndarray:
    """Dense, of length 1, and without what all the texts share. A few texts say little of what that is."""
    points = weighting(vectors)(vectors)
    if sparse.issparse(points):
        shared = np.flatnonzero(points.getnnz(axis=0) > (len(points.indptr) > NGRAM_DIMENSIONS))
        points = points[:, shared] if len(shared) else points[:, :1]
        if min(points.shape) > NGRAM_DIMENSIONS:
            points = TruncatedSVD(NGRAM_DIMENSIONS, n_iter=3, random_state=0).fit_transform(points)
        points = unit(points.toarray() if sparse.issparse(points) else points)
    return np.asarray(unit(points - points.sum(axis=0) / (len(points) + 1)), np.float32)


def _leaders(points: np.ndarray) -> np.ndarray:
    """For each point, the first of those that it is a rewording of, or else itself."""
    is_alike, leaders = points @ points.T >= REWORDING, np.full(len(points), -1)
    for index in range(len(points)):
        if leaders[index] < 0:
            leaders[is_alike[index] & (leaders < 0)] = leaders[index] = index
    return leaders


def _best_cut(points: np.ndarray) -> np.ndarray:
    """Ward's tree of the smoothed points, cut where the silhouette is best for the number of topics."""
    smoothed = _smoothed(points)
    tree, most = _tree(smoothed), max(3, min(len(points) / 3, 3 * math.sqrt(len(points))))

    def merit(topics: np.ndarray) -> float:
        # Smoothing makes clumps of noise, and the plain points reward every split. A real topic shows in both.
        both = max(_silhouette(points, topics), 0) * max(_silhouette(smoothed, topics), 0)
        return float(math.sqrt(both) / (topics.max() + 1) ** PRICE_OF_TOPICS)

    topics = max((_cut(tree, count) for count in np.unique(np.geomspace(2, most, CUTS_TRIED).round())), key=merit)
    return np.unique((points @ unit(sums_by(topics, points)).T).argmax(axis=1), return_inverse=True)[1]


def _smoothed(points: np.ndarray) -> np.ndarray:
    """Each point moved twice to the mean of its neighbours, which keeps its subject and loses its wording."""
    n = len(points)
    count = 1 + int(np.clip(0.7 * math.sqrt(n), 2, MOST_NEIGHBOURS))
    blocks = np.array_split(points, 1 + n // 500)
    nearest = np.concatenate([np.argpartition(-block @ points.T, count - 1)[:, :count].copy() for block in blocks])
    links = sparse.csr_matrix((np.ones(nearest.size, np.float32), nearest.ravel(), np.arange(n + 1) * count), (n, n))
    links += links.T
    return np.asarray(unit(links @ unit(links @ points)))


def _tree(points: np.ndarray) -> np.ndarray:
    cosines = squareform(points @ points.T, checks=False)
    return np.asarray(linkage(np.sqrt((2 - 2 * cosines).clip(0)), "ward"))


def _cut(tree: np.ndarray, count: int) -> np.ndarray:
    return np.unique(fcluster(tree, count, "maxclust"), return_inverse=True)[1]


def _silhouette(points: np.ndarray, topics: np.ndarray) -> float:
    """By cosine, where the mean distance to a topic needs only the topic's sum, and not every pair of points."""
    sizes, own = np.bincount(topics), (np.arange(len(points)), topics)
    if len(sizes) < 2:
        return 0
    likeness = points @ sums_by(topics, points).T
    within = 1 - (likeness[own] - 1) / (sizes[topics] - 1).clip(1)
    likeness /= sizes
    likeness[own] = -1
    between = 1 - likeness.max(axis=1)
    return float(np.where(sizes[topics] > 1, (between - within) / np.maximum(within, between).clip(1e-6), 0).mean())
