"""A mixture of von Mises-Fisher components with one concentration. A class has one component or several."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from gcd_trainer.cluster.kmeans import normalise_rows, sum_by_cluster

_FIT_TEMPERATURE = 0.05
_LABEL_WEIGHT = 5  # of a labelled row in a centroid, relative to an unlabelled one
_VOTE_WEIGHT = 0.3  # the cosine that a class gains if all of a row's neighbours have its label
_LARGE_SIZE_RATIO, _SIZE_WEIGHT = 4, 0.1  # only a component this much larger than the median gains prior probability
_EMPTY_OFFSET, _MAX_DISTINCT_COSINE = -4, 0.999
_RIDGE, _PSEUDO_LABEL_WEIGHT = 1, 0.1


@dataclass(frozen=True)
class Mixture:
    """The score of a component is `features @ weights.T + offsets`, in units of a cosine."""

    weights: np.ndarray  # (n_components, width)
    offsets: np.ndarray  # (n_components,)
    classes: np.ndarray  # (n_components,): the first are the classes themselves, in order

    @property
    def class_count(self) -> int:
        return int(self.classes.max()) + 1

    def score_components(self, features: np.ndarray, votes: sparse.csr_array) -> np.ndarray:
        """`votes` has the fraction of each row's neighbours that carry each label: (n_rows, n_classes)."""
        scores = features @ self.weights.T
        scores += self.offsets
        entries = votes[:, self.classes].tocoo()
        scores[entries.row, entries.col] += _VOTE_WEIGHT * entries.data
        return scores

    def compute_typical_score(self, features: np.ndarray) -> float:
        return float(np.median((features @ self.weights.T).max(axis=1)))

    def score_classes(self, features: np.ndarray, votes: sparse.csr_array) -> np.ndarray:
        """Return the score of each class's best component."""
        scores, class_count = self.score_components(features, votes), self.class_count
        for component in range(class_count, len(self.classes)):
            column = scores[:, self.classes[component]]
            np.maximum(column, scores[:, component], out=column)
        return scores[:, :class_count]


def fit_mixture(
    features: np.ndarray,
    labels: np.ndarray,
    votes: sparse.csr_array,
    components: np.ndarray,
    classes: np.ndarray,
    iteration_count: int,
) -> Mixture:
    """Run expectation-maximisation from each row's initial `components`. A labelled row stays in its class."""
    labelled = np.flatnonzero(labels >= 0)
    is_forbidden = classes != labels[labelled, None]
    sums = sum_by_cluster(features, components, len(classes))
    sizes = np.bincount(components, minlength=len(classes))
    for _ in range(iteration_count):
        scores = _create_mixture(sums, sizes, classes).score_components(features, votes)
        scores[labelled] -= 10 * is_forbidden
        responsibilities = apply_softmax(scores, _FIT_TEMPERATURE)
        sizes = responsibilities.sum(axis=0)
        responsibilities[labelled] *= _LABEL_WEIGHT
        sums = responsibilities.T @ features
    return _create_mixture(sums, sizes, classes)


def remove_duplicate_classes(mixture: Mixture, known_count: int) -> Mixture:
    """Drop the new classes that are empty or have converged onto an earlier one. Each class has one component."""
    is_duplicate = np.tril(mixture.weights @ mixture.weights.T > _MAX_DISTINCT_COSINE, -1).any(axis=1)
    is_kept = ~(is_duplicate | (mixture.offsets == _EMPTY_OFFSET)) | (mixture.classes < max(known_count, 2))
    return Mixture(mixture.weights[is_kept], mixture.offsets[is_kept], np.arange(np.count_nonzero(is_kept)))


def add_discriminant(
    mixture: Mixture, features: np.ndarray, labels: np.ndarray, votes: sparse.csr_array, weight: float
) -> Mixture:
    """Blend in a ridge regression on the labels and the mixture's predictions, which wins once labels are many."""
    targets = np.where(labels >= 0, labels, mixture.score_classes(features, votes).argmax(axis=1))
    weighted = features * np.where(labels >= 0, 1, _PSEUDO_LABEL_WEIGHT).astype(np.float32)[:, None]
    gram = weighted.T @ features + _RIDGE * np.eye(features.shape[1], dtype=np.float32)
    coefficients = np.linalg.solve(gram, sum_by_cluster(weighted, targets, mixture.class_count).T).T
    return replace(mixture, weights=(1 - weight) * mixture.weights + weight * coefficients[mixture.classes])


def score_labels_left_out(features: np.ndarray, clusters: np.ndarray, rows: np.ndarray, class_count: int) -> np.ndarray:
    """Return the cosines of `rows` to the class means, of which their own is computed without them."""
    sums = sum_by_cluster(features, clusters, class_count)
    scores = features[rows] @ normalise_rows(sums).T
    others = sums[clusters[rows]] - features[rows]
    is_alone = np.bincount(clusters[clusters >= 0])[clusters[rows]] == 1
    own_scores = np.einsum("ij,ij->i", features[rows], normalise_rows(others))
    scores[np.arange(len(rows)), clusters[rows]] = np.where(is_alone, 1, own_scores)
    return scores


def apply_softmax(scores: np.ndarray, temperature: float) -> np.ndarray:
    """Return the softmax of each row of `scores / temperature`, computed in place."""
    scores -= scores.max(axis=1, keepdims=True)
    scores *= 1 / temperature
    np.exp(scores.clip(min=-50, out=scores), out=scores)  # subnormal results would be slow
    scores /= scores.sum(axis=1, keepdims=True)
    return scores


def _create_mixture(sums: np.ndarray, sizes: np.ndarray, classes: np.ndarray) -> Mixture:
    is_empty = sizes < 1e-3
    offsets = _SIZE_WEIGHT * np.log((sizes / (_LARGE_SIZE_RATIO * np.median(sizes[~is_empty]))).clip(min=1))
    return Mixture(normalise_rows(sums), np.where(is_empty, _EMPTY_OFFSET, offsets).astype(np.float32), classes)
