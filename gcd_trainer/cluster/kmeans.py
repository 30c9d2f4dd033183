"""Centroids of unit features. A label or cluster of -1 means none."""

import numpy as np
from scipy import sparse
from scipy.special import softmax

from gcd_trainer.cluster.search import search_exactly

_ITERATION_COUNT = 3


def normalise_rows(values: np.ndarray) -> np.ndarray:
    """Like scikit-learn's `normalize`, without the validation that would double the time of an update."""
    return values / np.sqrt(np.einsum("ij,ij->i", values, values)).clip(min=1e-12)[:, None]


def assign_clusters(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's label if it has one, else the column of its highest score."""
    return np.where(labels >= 0, labels, scores.argmax(axis=1))


def compute_centroids(
    features: np.ndarray, clusters: np.ndarray, cluster_count: int, fallback: np.ndarray | int = 0
) -> np.ndarray:
    """Return each cluster's unit mean, or its row of `fallback` if it is empty."""
    sums = sum_by_cluster(features, clusters, cluster_count)
    return np.where(sums.any(axis=1, keepdims=True), normalise_rows(sums), fallback)


def compute_means(features: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return the mean of each cluster up to the last one that has a row, or zeros if it is empty."""
    sizes = np.bincount(clusters[clusters >= 0]).astype(features.dtype)
    return sum_by_cluster(features, clusters, len(sizes)) / sizes.clip(min=1)[:, None]


def find_nearest_means(features: np.ndarray, means: np.ndarray) -> np.ndarray:
    return search_exactly(means, features, 1)[0].ravel()


def sum_by_cluster(values: np.ndarray, clusters: np.ndarray, cluster_count: int) -> np.ndarray:
    rows = np.flatnonzero(clusters >= 0)
    ones = np.ones(len(rows), values.dtype)
    return sparse.csr_array((ones, (clusters[rows], rows)), (cluster_count, len(values))) @ values


def group_rows(clusters: np.ndarray, cluster_count: int, *sort_keys: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each cluster, ordered by `sort_keys` as in `np.lexsort`, then by index."""
    order = np.lexsort((*sort_keys, clusters))
    return np.split(order, np.searchsorted(clusters[order], range(cluster_count)))[1:]


def renumber_clusters(clusters: np.ndarray) -> np.ndarray:
    """Number the clusters from 0 without gaps, in their order."""
    return np.unique(clusters, return_inverse=True)[1]


def compute_class_probabilities(features: np.ndarray, centroids: np.ndarray, temperature: float) -> np.ndarray:
    """Return the softmax of the cosines to `centroids`."""
    return softmax(features @ centroids.T / temperature, axis=1)


def quantise_rows(features: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Group the rows into at most `max_count` small clusters, by a few steps of k-means."""
    if len(features) <= max_count:
        return np.arange(len(features))
    centroids = normalise_rows(features[rng.choice(len(features), max_count, replace=False)])
    for _ in range(_ITERATION_COUNT):
        clusters = renumber_clusters(find_nearest_means(features, centroids))
        centroids = compute_centroids(features, clusters, clusters.max() + 1)
    return clusters


def split_in_two(features: np.ndarray) -> np.ndarray:
    """Return 0 or 1 for each row, by k-means from a cut across the principal axis. Part 0 is the larger."""
    centred = features - features.mean(axis=0)
    axis = centred[np.einsum("ij,ij->i", centred, centred).argmax()]
    for _ in range(4 * _ITERATION_COUNT):  # power iteration
        axis = normalise_rows((centred @ axis @ centred)[None])[0]
    parts = (centred @ axis > 0).astype(int)
    for _ in range(_ITERATION_COUNT):
        parts = (features @ compute_centroids(features, parts, 2).T).argmax(axis=1)
    return parts if 2 * parts.sum() <= len(parts) else 1 - parts
