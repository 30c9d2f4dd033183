"""The number of classes, as a posterior median over the cuts of Ward's tree, which is built without the labels.

The prior favours cuts that are informative, keep neighbours together and separate their clusters. The likelihood
favours those at which the known classes occupy as many clusters as there are known classes.
"""

import numpy as np
from scipy.special import entr, softmax

from gcd_trainer.cluster.hierarchy import Hierarchy
from gcd_trainer.cluster.kmeans import compute_means
from gcd_trainer.cluster.neighbours import sample_rows

_CUT_RATIO = 1.05
_MIN_MEAN_SIZE = 3
_CROSSING_COST = 6.5  # in nats, if all neighbours were in other clusters
_SILHOUETTE_WEIGHT, _SILHOUETTE_SAMPLE_SIZE = 3, 2000
_PRIOR_SHARPNESS, _PRIOR_DEGREES_OF_FREEDOM = 10, 4  # heavy-tailed, since users' classes can be broad
_OCCUPANCY_ERROR = 0.2  # relative, for one known class
_LABEL_FRACTION_TOLERANCE = 2  # the factor by which chance and impurity change a class's labelled fraction


def estimate_class_count(tree: Hierarchy, features: np.ndarray, neighbours: np.ndarray, labels: np.ndarray) -> int:
    """Count known and new classes together. `features` and `neighbours` were computed without `labels`."""
    known_count, row_count = len(np.unique(labels[labels >= 0])), len(labels)
    min_count = max(known_count, 2)
    max_count = max(min(row_count // _MIN_MEAN_SIZE, tree.leaves.max() + 1), min_count)
    grid = np.geomspace(min_count, max_count, 1 + int(np.log(2 * max_count / min_count) / np.log(_CUT_RATIO)))
    gaps = tree.compute_gaps(max_count)
    counts = np.union1d(grid.round().astype(int), np.flatnonzero(gaps).clip(min_count, max_count))
    cuts = [tree.cut(count) for count in counts]

    qualities = gaps[counts] + np.array(
        [score_partition(cut, neighbours) + _SILHOUETTE_WEIGHT * compute_silhouette(features, cut) for cut in cuts]
    )
    deficits = _PRIOR_SHARPNESS * (qualities.max() - qualities) / _PRIOR_DEGREES_OF_FREEDOM
    log_posterior = -_PRIOR_DEGREES_OF_FREEDOM * np.log1p(deficits) + np.log(np.maximum(_CUT_RATIO - 1, 1 / counts))
    if np.count_nonzero(labels >= 0) >= 2 * known_count > 0:  # one label cannot show whether its class is split
        log_excess = np.log([_count_occupied_clusters(cut, labels) / known_count for cut in cuts])
        log_posterior -= known_count * (log_excess / _OCCUPANCY_ERROR) ** 2 / 2
    return int(counts[np.searchsorted(softmax(log_posterior).cumsum(), 0.5)])


def score_partition(clusters: np.ndarray, neighbours: np.ndarray) -> float:
    """Return the entropy of the cluster sizes, less a cost for the neighbours that the clusters separate."""
    neighbours = neighbours[:, : 1 + int(len(clusters) ** 0.5 / 2)]  # a small set has small classes
    crossing_fraction = np.mean(clusters[neighbours] != clusters[:, None]) if neighbours.size else 0
    return float(entr(np.bincount(clusters) / len(clusters)).sum() - _CROSSING_COST * crossing_fraction)


def _count_occupied_clusters(clusters: np.ndarray, labels: np.ndarray) -> float:
    """Count a cluster as 1 if its labelled fraction is that expected of a known class, and else in proportion."""
    is_labelled = labels >= 0
    assignments = clusters[is_labelled]
    labels = labels[is_labelled]
    sizes = np.bincount(clusters)
    fractions = (np.bincount(assignments, minlength=len(sizes)) / sizes)[assignments]
    # Users label as many images of a rare class as of a common one, so each class has its own expected fraction.
    class_fractions = np.bincount(labels, fractions)[labels] / np.bincount(labels)[labels]
    tolerance = _LABEL_FRACTION_TOLERANCE
    expected = np.median(fractions).clip(class_fractions / tolerance, class_fractions * tolerance)
    return float(np.minimum(np.bincount(assignments, 1 / (expected * sizes[assignments])), 1).sum())


def compute_silhouette(features: np.ndarray, clusters: np.ndarray) -> float:
    """Return scikit-learn's cosine silhouette of a sample, computed from cluster means instead of all distances."""
    rows = sample_rows(len(clusters), _SILHOUETTE_SAMPLE_SIZE)
    sizes = np.bincount(clusters)[clusters[rows]]
    cosines = features[rows] @ compute_means(features, clusters).T
    assigned = np.arange(len(rows)), clusters[rows]
    within = (1 - cosines[assigned]).clip(min=0) * sizes / np.maximum(sizes - 1, 1)
    cosines[assigned] = -1
    between = (1 - cosines.max(axis=1)).clip(min=0)
    return float(np.mean((sizes > 1) * (between - within) / np.maximum(within, between).clip(min=1e-6)))
