"""Fusion and whitening of features, so that the images of one class are close together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.special import softmax
from sklearn.utils.extmath import randomized_svd

from gcd_trainer.cluster.kmeans import compute_means, normalise_rows
from gcd_trainer.cluster.neighbours import find_nearest_neighbours, sample_rows

_WIDTH = 160
_MAX_CONCEPT_COUNT = 1000
_BLOCK_ROWS = 2000
_SAMPLE_SIZE = 2000  # for the estimates that compare all pairs of rows
_MAX_EXACT_SIZE = 1024  # of the input to the eigensolver, which is cubic in it
_LOCAL_NEIGHBOUR_COUNT = 3
_SCATTER_PRIOR_COUNT = 128  # the degrees of freedom at which the labels count as much as the neighbours
_RIDGE = 0.3  # as a fraction of the mean within-class variance


@dataclass(frozen=True)
class Fusion:
    """Joins the sources: each has unit rows, and is then centred and scaled."""

    widths: np.ndarray  # (n_sources,)
    scales: np.ndarray  # (n_sources,)
    centre: np.ndarray  # (total width,)

    def fuse_rows(self, sources: Sequence[np.ndarray], rows: np.ndarray | slice) -> np.ndarray:
        fused = np.hstack([_read_unit_rows(source, rows) for source in sources])
        fused -= self.centre
        fused *= np.repeat(self.scales, self.widths).astype(np.float32)
        return fused

    def iterate_blocks(self, sources: Sequence[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the fused rows in blocks, so that a memory map is not copied."""
        for start in range(0, len(sources[0]), _BLOCK_ROWS):
            yield (rows := slice(start, start + _BLOCK_ROWS)), self.fuse_rows(sources, rows)

    def project_rows(self, sources: Sequence[np.ndarray], projection: np.ndarray) -> np.ndarray:
        projected = np.empty((len(sources[0]), projection.shape[1]), np.float32)
        for rows, block in self.iterate_blocks(sources):
            projected[rows] = block @ projection
        return projected


def fit_fusion(sources: Sequence[np.ndarray], labels: np.ndarray) -> Fusion:
    rows = sample_rows(len(labels), _SAMPLE_SIZE)
    samples = [_read_unit_rows(source, rows) for source in sources]
    means = [sample.mean(axis=0) for sample in samples]
    weights = np.ones(len(sources))
    if len(sources) > 1:
        weights = np.array([_weigh_source(*arguments, labels) for arguments in zip(sources, means, strict=True)])
    scales = np.sqrt(weights / weights.sum() / [max(sample.var(axis=0).sum(), 1e-9) for sample in samples])
    widths = np.array([source.shape[1] for source in sources])
    return Fusion(widths, scales, np.concatenate(means))


def _weigh_source(source: np.ndarray, mean: np.ndarray, labels: np.ndarray) -> float:
    """Score a source by how well it ranks equally labelled rows first, and how clustered its neighbourhoods are."""
    features = normalise_rows(_read_unit_rows(source, sample_rows(len(source), _SAMPLE_SIZE // 2)) - mean)
    neighbours, _ = find_nearest_neighbours(features, 2 * _LOCAL_NEIGHBOUR_COUNT)
    transitivity = (neighbours[neighbours][..., None] == neighbours[:, None, None]).any(axis=-1).mean()

    labelled = np.flatnonzero(labels >= 0)
    labelled = labelled[sample_rows(len(labelled), _SAMPLE_SIZE)]
    features = normalise_rows(_read_unit_rows(source, labelled) - mean)
    cosines, is_same_class = features @ features.T, labels[labelled, None] == labels[labelled]
    np.fill_diagonal(cosines, -2)
    nearest = np.where(is_same_class, cosines, -2).max(axis=1, initial=-2, keepdims=True)
    reciprocal_ranks = 1 / (cosines >= nearest).sum(axis=1)[is_same_class.sum(axis=1) > 1]
    return float((transitivity + 0.01) * ((reciprocal_ranks.sum() + 1) / (len(reciprocal_ranks) + 1)) ** 3)


def compute_principal_axes(features: np.ndarray) -> np.ndarray:
    """Return up to `_WIDTH` leading right singular vectors as columns. `features` is not centred."""
    if features.shape[1] > _MAX_EXACT_SIZE:
        return randomized_svd(features, min(_WIDTH, len(features)), n_iter=3, random_state=0)[2].T
    return scipy.linalg.eigh(features.T @ features, driver="evd")[1][:, -min(_WIDTH, len(features)) :]


def compute_neighbour_scatter(features: np.ndarray) -> np.ndarray:
    """Estimate the within-class scatter without labels, from the differences between nearest neighbours."""
    rows = sample_rows(len(features), _SAMPLE_SIZE)
    neighbours, _ = find_nearest_neighbours(features, 1 + _LOCAL_NEIGHBOUR_COUNT, features[rows])  # and the row itself
    return _compute_scatter((features[rows, None] - features[neighbours]).reshape(-1, features.shape[1]))


def add_label_scatter(scatter: np.ndarray, features: np.ndarray, labels: np.ndarray, weight: float) -> np.ndarray:
    """Blend `scatter` with that of the labelled rows about their class means, which gets `weight`."""
    is_labelled = labels >= 0
    means = compute_means(features, labels)
    return (1 - weight) * scatter + weight * _compute_scatter(features[is_labelled] - means[labels[is_labelled]])


def compute_label_weight(labels: np.ndarray) -> float:
    """Return the weight of the labels' scatter, which grows with its degrees of freedom."""
    degrees_of_freedom = int((np.bincount(labels[labels >= 0]) - 1).clip(min=0).sum())
    return degrees_of_freedom / (degrees_of_freedom + _SCATTER_PRIOR_COUNT)


def compute_whitening(scatter: np.ndarray) -> np.ndarray:
    """Return the matrix that shrinks the directions of large within-class `scatter`, such as pose and background."""
    variances, directions = np.linalg.eigh(scatter)
    return (directions / np.sqrt(variances.clip(min=0) + _RIDGE / len(variances))).astype(np.float32)


def compute_teacher_features(embeddings: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Join the centred embeddings and concept features. The latter keep their scale: small where no concept fits."""
    concept_features = _compute_concept_features(logits)
    centred = normalise_rows(embeddings - embeddings.mean(axis=0))
    return np.hstack([centred, concept_features - concept_features.mean(axis=0)])


def _compute_concept_features(logits: np.ndarray) -> np.ndarray:
    """Return the square roots of softened concept probabilities, for the concepts with the largest variance."""

    def compute_roots(rows: np.ndarray) -> np.ndarray:
        return np.sqrt(softmax(rows / 2, axis=1))

    block_count = 1 + len(logits) // _BLOCK_ROWS
    columns = np.argsort(-compute_roots(logits[::block_count]).var(axis=0))[:_MAX_CONCEPT_COUNT]
    return np.concatenate([compute_roots(block)[:, columns] for block in np.array_split(logits, block_count)])


def _read_unit_rows(source: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    values = np.asarray(source[rows], np.result_type(source, np.float32))
    return normalise_rows(values).astype(np.float32, copy=False)


def _compute_scatter(differences: np.ndarray) -> np.ndarray:
    """Return the second moments scaled to a trace of 1, or to about 0 if the rows are duplicates."""
    moments = differences.T @ differences
    return moments / max(np.trace(moments), 1e-6 * len(differences), 1e-6)
