"""The rows whose labels would teach the model most."""

import numpy as np

from gcd_trainer.cluster.kmeans import compute_centroids
from gcd_trainer.cluster.model import ClusterModel, Reference, spread_labels
from gcd_trainer.cluster.neighbours import sample_rows

_MIN_CANDIDATES, _MAX_COMPARED_LABELS = 1000, 2000
_MIN_PART_SIZE = 3
_MIN_PART_DISTANCE = 1  # from the nearest label, relative to that of the median unlabelled row


def select_queries(model: ClusterModel, parts: np.ndarray, is_candidate: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` candidates, one of a burst while others remain.

    First come the centres of clusters without a label, then those of `parts` that are far from any label, then
    doubtful rows in doubtful neighbourhoods that are unlike each other and the labelled rows.
    """
    reference = model.reference
    labels = spread_labels(model.labels, model.reference.bursts)
    candidates = np.flatnonzero(is_candidate & (labels < 0))
    candidates = candidates[np.unique(reference.bursts[candidates], return_index=True)[1]]
    labelled = np.flatnonzero(model.labels >= 0)
    labelled_features = reference.smooth_rows(labelled[sample_rows(len(labelled), _MAX_COMPARED_LABELS)])

    def measure_distances(features: np.ndarray) -> np.ndarray:
        return 1 - (features @ labelled_features.T).max(axis=1, initial=0)

    chosen: dict[int, None] = {}
    if len(candidates):
        centres, _ = _find_unlabelled_centres(reference, model.clusters, labels, candidates)
        chosen |= dict.fromkeys(centres.tolist())
        centres, sizes = _find_unlabelled_centres(reference, parts, labels, candidates)
        distances = measure_distances(reference.smooth_rows(centres))
        sample = candidates[sample_rows(len(candidates), _MIN_CANDIDATES)]
        median = np.median(measure_distances(reference.smooth_rows(sample)))
        is_far = (distances > _MIN_PART_DISTANCE * median) & (sizes >= _MIN_PART_SIZE)
        is_far &= ~np.isin(model.clusters[centres], model.clusters[list(chosen)])
        chosen |= dict.fromkeys(centres[is_far][np.argsort(-(sizes * distances**2)[is_far])].tolist())

    values = compute_doubt(model)[candidates]
    best = np.argsort(-values)[: max(_MIN_CANDIDATES, 4 * count)]
    rows, values = candidates[best], values[best]
    features = reference.smooth_rows(rows)
    distances = measure_distances(features)
    pending = list(chosen)[:count]
    while len(chosen) < min(count, len(rows)):
        distances = np.minimum(
            distances, 1 - (features @ reference.smooth_rows(np.array(pending, int)).T).max(axis=1, initial=0)
        )
        values[np.isin(rows, pending)] = -1
        pending = [int(rows[np.where(values < 0, -1, values * distances.clip(min=0) ** 0.5).argmax()])]
        chosen |= dict.fromkeys(pending)
    if len(chosen) < count:
        chosen |= dict.fromkeys(np.flatnonzero(is_candidate).tolist())
    return np.array(list(chosen)[:count], int)


def compute_doubt(model: ClusterModel) -> np.ndarray:
    """Add each row's probability of being wrong to the mean of its neighbours'."""
    doubt = np.where(model.labels < 0, 1 - model.confidence, 0)
    return doubt + model.reference.averaging @ doubt


def _find_unlabelled_centres(
    reference: Reference, groups: np.ndarray, labels: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the most central candidate and the size of each group without a label, the largest first."""
    rows = candidates[~np.isin(groups[candidates], groups[labels >= 0]) & (groups[candidates] >= 0)]
    sizes = np.bincount(groups[rows])
    is_sampled = np.isin(reference.bursts[rows], reference.rows)
    rows = rows[is_sampled | ~np.isin(groups[rows], groups[rows[is_sampled]])]
    group_ids, indices = np.unique(groups[rows], return_inverse=True)
    features = reference.smooth_rows(rows)
    cosines = np.einsum("ij,ij->i", features, compute_centroids(features, indices, len(group_ids))[indices])
    order = np.lexsort((-cosines, indices))
    centres = rows[order[np.searchsorted(indices[order], range(len(group_ids)))]]
    by_size = np.argsort(-sizes[group_ids], kind="stable")
    return centres[by_size], sizes[group_ids][by_size]
