"""Greedy choice of concepts that complement each other: forward stepwise discriminant analysis (Wilks' lambda).

Each step adds the concept with the largest ratio of total to within-class variance, both conditional on the concepts
already chosen. A synonym of a chosen concept has no conditional variance, and is passed over.
"""

import numpy as np
from scipy import sparse
from scipy.special import softmax

MAX_SAMPLE_SIZE = 2000

_MAX_CANDIDATES = 1000
_MIN_CANDIDATES_PER_CONCEPT = 3
_NEIGHBOUR_COUNT = 5
_RIDGE = 0.05  # the fraction of a concept's variance that counts as noise


def count_candidates(concept_count: int, spectral_count: int) -> int:
    """Return how many of the best-scoring concepts compete, given the `spectral_count` that eq. 9 keeps."""
    return max(min(spectral_count, _MAX_CANDIDATES), _MIN_CANDIDATES_PER_CONCEPT * concept_count)


def select_diverse(logits: np.ndarray, labels: np.ndarray, count: int, forced_count: int) -> np.ndarray:
    """Return `count` columns of `logits` in the order chosen, starting with the first `forced_count`.

    `labels` has a class index for each row, or -1.
    """
    centred = logits - logits.mean(axis=0)
    centred /= centred.std(axis=0).clip(min=1e-12)
    deviations = centred / np.sqrt(len(centred)), _compute_within_class_deviations(centred, logits, labels)
    # A partial Cholesky factorisation of each covariance, of which only the chosen columns are computed.
    factors = np.zeros((2, count, logits.shape[1]), logits.dtype)
    variances = np.array([np.einsum("ij,ij->j", rows, rows) for rows in deviations]) + _RIDGE
    chosen: list[int] = []
    for step in range(count):
        ratios = variances[0] / variances[1].clip(min=_RIDGE)
        ratios[chosen] = -np.inf
        chosen.append(column := step if step < forced_count else int(ratios.argmax()))
        for rows, factor, variance in zip(deviations, factors, variances, strict=True):
            covariances = rows[:, column] @ rows - factor[:step, column] @ factor[:step]
            factor[step] = covariances / np.sqrt(max(variance[column], _RIDGE))
            variance -= factor[step] ** 2
    return np.array(chosen, int)


def _compute_within_class_deviations(values: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return D such that D^T D estimates the within-class covariance of `values`.

    A row deviates from the mean of the other rows of its class or, if it has none, from that of its nearest neighbours.
    """
    is_labelled = labels >= 0
    membership = sparse.csr_array(
        (np.ones(is_labelled.sum(), values.dtype), (np.flatnonzero(is_labelled), labels[is_labelled])),
        (len(labels), max(labels.max(), 0) + 1),
    )
    peer_counts = membership @ membership.sum(axis=0) - 1
    peer_sums = membership @ (membership.T @ values) - values
    if len(rows := np.flatnonzero(peer_counts < 1)):
        neighbours = _find_neighbours(logits, rows)
        peer_counts[rows] = neighbours.shape[1]
        peer_sums[rows] = sum(values[column] for column in neighbours.T)
    peer_counts = peer_counts[:, None]
    return (values - peer_sums / peer_counts) / np.sqrt((1 + 1 / peer_counts) * len(values))


def _find_neighbours(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Compare rows by the Hellinger distance of their softened concept probabilities."""
    roots = np.sqrt(softmax(logits / 2, axis=1))
    similarities = roots[rows] @ roots.T
    similarities[np.arange(len(rows)), rows] = -1
    neighbours = []
    for _ in range(min(_NEIGHBOUR_COUNT, len(logits) - 1)):  # for so few, faster than a partition
        neighbours.append(similarities.argmax(axis=1))
        similarities[np.arange(len(rows)), neighbours[-1]] = -1
    return np.column_stack(neighbours)
