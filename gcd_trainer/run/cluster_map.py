"""A 2-D map whose cost does not grow with the images: t-SNE positions the centroids, and images lie around them."""

import numpy as np
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from gcd_trainer.cluster.kmeans import compute_centroids

_LAYOUT_TEMPERATURE = 0.1  # for cosines: an image between two clusters is drawn between them


def compute_2d_layout(features: np.ndarray, clusters: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return coordinates of shape (len(rows), 2) in the unit square, from unit `features`."""
    non_empty, clusters = np.unique(clusters, return_inverse=True)
    centroids = compute_centroids(features, clusters, len(non_empty))
    coordinates = _embed_centroids(centroids)
    features, clusters = features[rows], clusters[rows]

    cosines, assigned = features @ centroids.T, (np.arange(len(rows)), clusters)
    assigned_cosines, cosines[assigned] = cosines[assigned], -1
    interpolation_weight = 0.4 / (1 + np.exp((assigned_cosines - cosines.max(axis=1)) / _LAYOUT_TEMPERATURE))
    # Limit the offset towards the second cluster: points on the way to a distant one would overlap other clusters.
    offsets = coordinates[cosines.argmax(axis=1)] - coordinates[clusters]
    spacing = np.median(NearestNeighbors(n_neighbors=1).fit(coordinates).kneighbors()[0]) if len(non_empty) > 1 else 1
    offsets *= np.minimum(1, 2 * spacing / np.linalg.norm(offsets, axis=1, keepdims=True).clip(min=1e-9))

    residuals = features - centroids[clusters]
    jitter = residuals @ np.linalg.eigh(residuals.T @ residuals)[1][:, -2:]
    jitter *= 0.2 * spacing / max(jitter.std(), 1e-9)
    points = coordinates[clusters] + interpolation_weight[:, None] * offsets + jitter
    return (points - points.min(axis=0)) / np.ptp(points, axis=0).clip(min=1e-9)


def _embed_centroids(centroids: np.ndarray) -> np.ndarray:
    count = len(centroids)
    if count < 8 or centroids.shape[1] < 2:  # too few for t-SNE
        angles = 2 * np.pi * np.arange(count) / count
        return np.column_stack([np.cos(angles), np.sin(angles)])
    with threadpool_limits(1, "openmp"):  # its threads would spin while others decode the thumbnails
        return TSNE(perplexity=min(15, count / 3), max_iter=500, random_state=0).fit_transform(centroids)
