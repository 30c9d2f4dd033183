"""The first partition of the rows: a dominant class if there is one, then a cut of Ward's tree over the rest."""

import numpy as np

from gcd_trainer.cluster.counting import estimate_class_count
from gcd_trainer.cluster.dominance import cluster_coarsely, find_dominant_class
from gcd_trainer.cluster.hierarchy import build_hierarchy
from gcd_trainer.cluster.kmeans import assign_clusters, compute_centroids, normalise_rows, renumber_clusters
from gcd_trainer.cluster.neighbours import NEIGHBOUR_COUNT, Graph, build_graph

_MAX_LEAVES, _MAX_CONSENSUS_LEAVES, _MAX_MEAN_LEAF_SIZE = 2000, 600, 8
_MAX_CONSENSUS_SIZE = 5 * 10**6  # rows x classes; its cost grows with the square of the classes
_CONSENSUS_COUNT_RATIOS, _CONSENSUS_ITERATION_COUNT = (0.85, 1, 1.1, 1.2, 1.3), 3
_SUBSPACE_FRACTION, _MIN_SUBSPACE_WIDTH = 0.6, 32


def choose_neighbour_count(row_count: int, class_count: int) -> int:
    """Allow at most a third of a mean class, so that most neighbours are of the row's own class."""
    return min(row_count // (3 * class_count), NEIGHBOUR_COUNT)


def partition_rows(
    unsupervised: Graph, supervised: Graph, labels: np.ndarray, class_count: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return a cluster for each row, which for a labelled row is its label. `class_count` is estimated if None.

    The two graphs have the same rows, whitened without and with the labels.
    """
    known_count = labels.max() + 1
    max_leaves = max(_MAX_LEAVES, len(labels) // _MAX_MEAN_LEAF_SIZE)
    tree = build_hierarchy(unsupervised.lightly_smoothed, np.full(len(labels), -1), max_leaves, rng)
    coarse = cluster_coarsely(unsupervised, labels, rng)
    is_dominant = find_dominant_class(unsupervised, tree, coarse, labels)
    if class_count is None and is_dominant.all():
        return np.zeros(len(labels), int)
    dominant, rest_count = np.bincount(coarse).argmax(), np.count_nonzero(~is_dominant)
    min_count = max(known_count + (dominant >= known_count), 2)
    max_count = 1 + rest_count
    if is_dominant.any() and rest_count > 1 and min_count <= (class_count or min_count) <= max_count:
        rest = ~is_dominant
        clusters = np.full(len(labels), dominant if dominant < known_count else known_count + len(labels))
        known, rest_labels = np.unique(np.append(labels[rest], -1), return_inverse=True)
        graphs = build_graph(unsupervised.features[rest]), build_graph(supervised.features[rest])
        others = partition_rows(*graphs, rest_labels[:-1] - 1, class_count and class_count - 1, rng)
        clusters[rest] = np.append(known[1:], known_count + np.arange(len(labels)))[others]
        return renumber_clusters(clusters)

    class_count = class_count or estimate_class_count(tree, unsupervised.features, unsupervised.neighbours, labels)
    smoothed = supervised.smooth_features(choose_neighbour_count(len(labels), class_count))
    are_separate = tree.compute_gaps(class_count)[class_count] > 0
    # Separate clusters need no consensus, which would favour equal sizes.
    if are_separate or len(labels) * class_count > _MAX_CONSENSUS_SIZE:
        return build_hierarchy(smoothed, labels, max(max_leaves, 2 * class_count), rng).cut(class_count)
    return _build_consensus(smoothed, labels, class_count, rng)


def _build_consensus(
    features: np.ndarray, labels: np.ndarray, class_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Cluster the rows by their clusters in several trees, each on a random subspace: one greedy tree is unstable."""
    max_leaves, memberships = max(_MAX_CONSENSUS_LEAVES, 6 * class_count), []
    width = max(int(_SUBSPACE_FRACTION * features.shape[1]), _MIN_SUBSPACE_WIDTH)
    for ratio in _CONSENSUS_COUNT_RATIOS:
        columns = rng.permutation(features.shape[1])[:width]
        tree = build_hierarchy(normalise_rows(features[:, columns]), labels, max_leaves, rng)
        clusters = tree.cut(round(ratio * class_count))
        for _ in range(_CONSENSUS_ITERATION_COUNT):
            clusters = assign_clusters(features @ compute_centroids(features, clusters, clusters.max() + 1).T, labels)
        memberships.append(np.eye(clusters.max() + 1, dtype=np.float32)[clusters])
    return build_hierarchy(np.hstack([features, *memberships]), labels, max_leaves, rng).cut(class_count)
