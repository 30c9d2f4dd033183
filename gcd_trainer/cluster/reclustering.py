"""What the clustering gives the student: a class prior, and reclusterings of its features during training."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from gcd_trainer.cluster.kmeans import assign_clusters
from gcd_trainer.cluster.model import ClusterModel, fit_cluster_model

_LARGE_SIZE_RATIO = 4  # over the median: overlapping clusters differ in size even if their classes do not


def recluster_features(initial: ClusterModel, features: np.ndarray, class_directions: np.ndarray) -> np.ndarray:
    """Cluster the student's unit `features` with those of `initial`, and number the clusters as the student does.

    The features soon separate classes that the classifier has merged, which gradient descent does not undo.
    """
    labels = initial.labels
    class_count = len(class_directions)
    known_count = initial.labels.max() + 1
    clusters = fit_cluster_model([features, initial.reference.features], labels, class_count, seed=0).clusters
    predicted = assign_clusters(features @ class_directions.T, labels)
    overlaps = np.bincount(clusters * class_count + predicted, minlength=class_count**2).reshape(class_count, -1)
    matches = linear_sum_assignment(overlaps[known_count:, known_count:], maximize=True)[1]
    return np.append(np.arange(known_count), known_count + matches)[clusters]


def estimate_class_prior(clusters: np.ndarray, cluster_count: int, strata: Sequence[np.ndarray]) -> np.ndarray:
    """Return each class's weight in a batch that draws equally from `strata`: equal unless a class is very large."""
    fractions = [np.bincount(clusters[rows], minlength=cluster_count) / len(rows) for rows in strata]
    sizes = np.bincount(clusters, minlength=cluster_count)
    is_unequal = sizes.max() > _LARGE_SIZE_RATIO * np.median(sizes)
    return np.mean(fractions, axis=0).clip(min=0.1 / cluster_count) if is_unequal else np.ones(cluster_count)
