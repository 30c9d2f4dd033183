"""The whole clustering: fusion, bursts, whitening, the first partition, and the mixture that refines it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from scipy.special import expit

from gcd_trainer.cluster import space
from gcd_trainer.cluster.bursts import find_bursts, is_frame_of_nearest
from gcd_trainer.cluster.dominance import move_centre_out_of_majority
from gcd_trainer.cluster.kmeans import assign_clusters, normalise_rows, sum_by_cluster
from gcd_trainer.cluster.mixture import (
    Mixture,
    apply_softmax,
    fit_mixture,
    remove_duplicate_classes,
    score_labels_left_out,
)
from gcd_trainer.cluster.neighbours import (
    SELF_DISTANCE,
    build_averaging_matrix,
    build_graph,
    find_near_neighbours,
    find_nearest_neighbours,
    smooth_features,
)
from gcd_trainer.cluster.partition import choose_neighbour_count, partition_rows
from gcd_trainer.cluster.sampling import sample_reference_rows
from gcd_trainer.cluster.search import search_exactly

_BLOCK_VALUES = 2**22
_MAX_CACHED_ROWS = 200_000  # beyond this, smoothing all rows would delay the start of a review by seconds
_MIN_ITERATIONS, _MAX_ITERATIONS, _MAX_FIT_VALUES = 3, 15, 10**8  # the last bounds iterations x rows x classes
_OWN_WEIGHT = 0.5  # of a row, relative to the mean of its neighbours
_TEMPERATURE_FACTOR = 0.31  # times the root of the median distance to a centroid; calibrates the confidence
_BACKGROUND_MARGIN = 0.5  # a row whose best cosine is this far below the median is as likely to be of no class
_MIN_SUSPECT_MARGIN, _MIN_SUSPECT_LOG_ODDS = 0.25, 3  # either suffices; the margin is a difference of cosines
_REJECTION_QUANTILE, _MIN_REJECTION_RATIO = 0.98, 1.3


@dataclass(frozen=True)
class Reference:
    """The part of a fit that labels added later do not change."""

    fusion: space.Fusion
    projection: np.ndarray  # (total width, width): the principal axes, then the whitening
    features: np.ndarray  # (n_images, width): unit rows
    bursts: np.ndarray  # (n_images,): the row that represents each row's burst
    rows: np.ndarray  # those that were clustered and that serve as neighbours: at most one of a burst
    neighbours: np.ndarray  # (n_images, neighbour_count), nearest first; -1 where too distant

    @cached_property
    def averaging(self) -> sparse.csr_array:
        return build_averaging_matrix(self.neighbours.clip(min=0), self.neighbours >= 0, len(self.features))

    def smooth_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the features of `rows`, averaged with those of their neighbours."""
        if len(self.features) <= _MAX_CACHED_ROWS:
            return self._smoothed[rows]
        return smooth_features(self.features[rows], self.features, self.averaging[rows], _OWN_WEIGHT)

    def find_neighbours(self, queries: np.ndarray) -> np.ndarray:
        positions, distances = find_nearest_neighbours(self.features[self.rows], self.neighbours.shape[1], queries)
        return _mask_distant_neighbours(self.rows[positions], distances)

    @cached_property
    def _smoothed(self) -> np.ndarray:
        return smooth_features(self.features, self.features, self.averaging, _OWN_WEIGHT)


@dataclass(frozen=True)
class Rejector:
    """Rejects rows that are far from every cluster. It measures before the projection, which discards what is new."""

    means: np.ndarray  # (n_clusters, total width)
    distances: np.ndarray  # (n_images,): of each fitted row to the mean of the other rows of its cluster
    max_distance: float


class Prediction(NamedTuple):
    probabilities: np.ndarray  # (n_rows, n_classes)
    is_rejected: np.ndarray
    typicality: np.ndarray  # higher for a row that is near a centroid and a fitted row


@dataclass(frozen=True)
class ClusterModel:
    reference: Reference
    rejector: Rejector
    labels: np.ndarray  # (n_images,): class indices, -1 where unlabelled
    exclusions: np.ndarray  # (n, 2): a row, and a class that it is not of
    metric: np.ndarray  # (width, width): a further whitening, by labels that were added later
    mixture: Mixture
    typical_score: float  # the median over the rows of the best score
    clusters: np.ndarray  # (n_images,): -1 for junk
    confidence: np.ndarray  # (n_images,)

    @property
    def class_count(self) -> int:
        return self.mixture.class_count

    @property
    def temperature(self) -> float:
        return _TEMPERATURE_FACTOR * max(1 - self.typical_score, 0.01) ** 0.5

    def predict_rows(self, sources: Sequence[np.ndarray]) -> Prediction:
        """Classify further rows. One that repeats a fitted row gets that row's probabilities."""
        reference, dtype, results = self.reference, np.result_type(*sources, np.float32), []
        for _, block in reference.fusion.iterate_blocks(sources):
            queries = normalise_rows(block @ reference.projection)
            nearest, distances = (values[:, 0] for values in find_nearest_neighbours(reference.features, 1, queries))
            probabilities = np.empty((len(block), self.class_count), dtype)
            is_new = distances >= SELF_DISTANCE
            probabilities[~is_new] = self.compute_fitted_probabilities(nearest[~is_new], dtype)
            if is_new.any():
                neighbours = reference.find_neighbours(queries[is_new])
                averaging = build_averaging_matrix(neighbours.clip(min=0), neighbours >= 0, len(self.labels))
                smoothed = smooth_features(queries[is_new], reference.features, averaging, _OWN_WEIGHT)
                probabilities[is_new] = self._compute_probabilities(smoothed.astype(dtype), averaging @ self._own_votes)
            scores = normalise_rows(queries.astype(dtype) @ self.metric) @ self.mixture.weights.T
            is_distant = search_exactly(self.rejector.means, block, 1)[1].ravel() > self.rejector.max_distance**2
            is_junk = self.clusters[nearest] < 0
            results.append((probabilities, (is_distant & is_new) | is_junk, scores.max(axis=1) - distances / 2))
        return Prediction(*map(np.concatenate, zip(*results, strict=True)))

    def compute_fitted_probabilities(self, rows: np.ndarray | slice, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Return the class probabilities of fitted `rows`. The frames of a burst get those of its representative."""
        sources = self.reference.bursts[rows]
        votes = self.reference.averaging[sources] @ self._own_votes
        probabilities = self._compute_probabilities(
            self.reference.smooth_rows(sources).astype(dtype, copy=False), votes
        )
        if len(self.exclusions):
            excluded = self._own_votes[rows].minimum(0).nonzero()
            probabilities[excluded] = 0
            probabilities[excluded[0]] /= probabilities[excluded[0]].sum(axis=1, keepdims=True).clip(min=1e-30)
        return probabilities

    def count_votes(self, rows: np.ndarray, class_count: int) -> sparse.csr_array:
        """Return the fraction of the neighbours of `rows` that have each label, less those that exclude it."""
        return self.reference.averaging[rows] @ self._encode_votes(class_count)

    def assign_rows(self, rows: np.ndarray | None = None) -> ClusterModel:
        """Return this model with the `clusters` and `confidence` of `rows`, or of all, computed."""
        burst_labels = spread_labels(self.labels, self.reference.bursts)
        block_rows = 1 + _BLOCK_VALUES // len(self.mixture.classes)
        rows = np.arange(len(self.labels)) if rows is None else rows
        clusters = self.clusters.copy()
        confidence = self.confidence.copy()
        for block in np.split(rows, range(block_rows, len(rows), block_rows)):
            probabilities = self.compute_fitted_probabilities(block)
            positions = np.arange(len(block))
            is_allowed = probabilities[positions, burst_labels[block]] > 0
            chosen = assign_clusters(probabilities, np.where(is_allowed, burst_labels[block], self.labels[block]))
            clusters[block], confidence[block] = chosen, probabilities[positions, chosen]
        clusters[(confidence == 0) & (self.labels < 0)] = -1  # every class is excluded
        return replace(self, clusters=clusters, confidence=confidence)

    def find_suspected_label_errors(self) -> list[tuple[int, int]]:
        """List (row, likelier class) for the labels that seem wrong, the most suspect first."""
        rows = np.flatnonzero(self.labels >= 0)
        sample = np.append(rows, np.setdiff1d(self.reference.rows, rows, assume_unique=True))
        features = normalise_rows(self.reference.smooth_rows(sample) @ self.metric)
        scores = score_labels_left_out(features, self.clusters[sample], np.arange(len(rows)), self.class_count)
        min_margin = min(_MIN_SUSPECT_MARGIN, _MIN_SUSPECT_LOG_ODDS * self.temperature)
        # A new cluster may be a part of the given class, so it needs twice the margin.
        scores -= min_margin * ~np.isin(np.arange(self.class_count), self.labels[rows])
        margins = scores.max(axis=1) - scores[np.arange(len(rows)), self.labels[rows]]
        order = np.argsort(-margins)[: np.count_nonzero(margins > min_margin)]
        return list(zip(rows[order].tolist(), scores[order].argmax(axis=1).tolist(), strict=True))

    @cached_property
    def _own_votes(self) -> sparse.csr_array:
        return self._encode_votes(self.class_count)

    def _encode_votes(self, class_count: int) -> sparse.csr_array:
        """Return 1 for each row's label, and -1 for each class that it excludes."""
        labels = spread_labels(self.labels, self.reference.bursts)
        excluded_rows, excluded_classes = self.exclusions.T
        is_unlabelled = self.labels[excluded_rows] < 0
        excluded_rows, excluded_classes = excluded_rows[is_unlabelled], excluded_classes[is_unlabelled]
        labels[excluded_rows[labels[excluded_rows] == excluded_classes]] = -1  # an exclusion overrides a burst's label
        rows = np.flatnonzero(labels >= 0)
        values = np.ones(len(rows) + len(excluded_rows), np.float32)
        values[len(rows) :] = -1
        indices = np.append(rows, excluded_rows), np.append(labels[rows], excluded_classes)
        return sparse.csr_array((values, indices), (len(labels), class_count))

    def _compute_probabilities(self, smoothed: np.ndarray, votes: sparse.csr_array) -> np.ndarray:
        """The probability of belonging to no class is spread evenly, which lowers the confidence of atypical rows."""
        scores = self.mixture.score_classes(normalise_rows(smoothed @ self.metric), votes)
        temperature = self.temperature
        margins = scores.max(axis=1) - self.typical_score + _BACKGROUND_MARGIN
        background = expit(-margins / temperature)
        probabilities = apply_softmax(scores, temperature)
        probabilities *= 1 - background[:, None]
        probabilities += background[:, None] / self.class_count
        return probabilities


def fit_cluster_model(
    sources: Sequence[np.ndarray],
    labels: np.ndarray,
    class_count: int | None,
    seed: int,
    initial_clusters: np.ndarray | None = None,
) -> ClusterModel:
    """Cluster the rows of `sources`. If `class_count` is None, it is estimated.

    With `initial_clusters`, the mixture starts from those instead of from a hierarchy.
    """
    min_class_count = max(labels.max() + 1, (class_count or 0) // 2)
    sample = sample_reference_rows(sources, labels, class_count or 0)
    sample_sources = sources if len(sample) == len(labels) else [source[sample] for source in sources]
    fusion = move_centre_out_of_majority(
        space.fit_fusion(sample_sources, labels[sample]), sample_sources, labels[sample]
    )
    fused = fusion.fuse_rows(sample_sources, slice(None))
    axes = space.compute_principal_axes(fused)
    projected, bursts = normalise_rows(fused @ axes), np.arange(len(labels))
    representatives = find_bursts(projected, labels[sample], min_class_count)
    bursts[sample], positions = sample[representatives], np.unique(representatives)
    rows, projected = sample[positions], projected[positions]
    del fused, sample_sources

    scatter = space.compute_neighbour_scatter(projected)
    label_weight = space.compute_label_weight(labels[rows])
    whitening = space.compute_whitening(space.add_label_scatter(scatter, projected, labels[rows], label_weight))
    features = normalise_rows(fusion.project_rows(sources, projection := axes @ whitening))
    graph = build_graph(features[rows])

    if initial_clusters is None:
        unsupervised = (
            build_graph(normalise_rows(projected @ space.compute_whitening(scatter))) if label_weight else graph
        )
        clusters = partition_rows(unsupervised, graph, labels[rows], class_count, np.random.default_rng(seed))
    else:
        clusters = initial_clusters[rows]
    is_count_estimated = class_count is None
    class_count = class_count or max(
        int(clusters.max()) + 1, min(2, len(labels) - (labels >= 0).sum() + labels.max() + 1)
    )

    count = choose_neighbour_count(len(rows), class_count)
    neighbours = np.full((len(labels), count), -1)
    neighbours[rows] = _mask_distant_neighbours(rows[graph.neighbours][:, :count], graph.distances[:, :count])
    if len(others := np.delete(np.arange(len(labels)), sample)):
        nearest, distances = find_nearest_neighbours(graph.features, max(count, 2), features[others])
        neighbours[others] = _mask_distant_neighbours(rows[nearest], distances)[:, :count]
        is_frame = is_frame_of_nearest(distances) & (labels[others] < 0)
        bursts[others[is_frame]] = rows[nearest[is_frame, 0]]
    reference = Reference(fusion, projection, features, bursts, rows, neighbours[bursts])

    model = fit_from_clusters(reference, labels, clusters, class_count, is_count_estimated)
    return replace(model, rejector=_fit_rejector(sources, reference, model.clusters))


def fit_from_clusters(
    reference: Reference, labels: np.ndarray, clusters: np.ndarray, class_count: int, may_drop_classes: bool = False
) -> ClusterModel:
    """Fit the mixture from the `clusters` of `reference.rows`. The model rejects no row."""
    rows, empty = reference.rows, np.zeros(0)
    model = ClusterModel(
        reference,
        Rejector(np.zeros((1, len(reference.projection)), np.float32), np.zeros(len(labels)), np.inf),
        labels,
        exclusions=np.zeros((0, 2), int),
        metric=np.eye(reference.features.shape[1], dtype=np.float32),
        mixture=Mixture(empty, empty, np.arange(class_count)),
        typical_score=0,
        clusters=np.zeros(len(labels), int),
        confidence=np.zeros(len(labels), np.float32),
    )
    features, votes = reference.smooth_rows(rows), model.count_votes(rows, class_count)
    iteration_count = int(np.clip(_MAX_FIT_VALUES // (len(rows) * class_count), _MIN_ITERATIONS, _MAX_ITERATIONS))
    mixture = fit_mixture(features, labels[rows], votes, clusters, model.mixture.classes, iteration_count)
    mixture = remove_duplicate_classes(mixture, labels.max() + 1) if may_drop_classes else mixture
    return replace(model, mixture=mixture, typical_score=mixture.compute_typical_score(features)).assign_rows()


def spread_labels(labels: np.ndarray, bursts: np.ndarray) -> np.ndarray:
    """Give the unlabelled frames of a burst the label of a labelled one."""
    burst_labels, is_labelled = np.full(len(labels), -1), labels >= 0
    burst_labels[bursts[is_labelled]] = labels[is_labelled]
    return np.where(is_labelled, labels, burst_labels[bursts])


def _mask_distant_neighbours(neighbours: np.ndarray, distances: np.ndarray) -> np.ndarray:
    return np.where(find_near_neighbours(distances), neighbours, -1)


def _fit_rejector(sources: Sequence[np.ndarray], reference: Reference, clusters: np.ndarray) -> Rejector:
    fusion, rows = reference.fusion, reference.rows
    sizes = np.bincount(clusters[rows], minlength=clusters.max() + 1).astype(np.float32)
    means = sum_by_cluster(fusion.fuse_rows(sources, rows), clusters[rows], len(sizes)) / sizes.clip(min=1)[:, None]
    distances = np.concatenate(
        [np.linalg.norm(block - means[clusters[part]], axis=1) for part, block in fusion.iterate_blocks(sources)]
    )
    distances *= (sizes / (sizes - 1).clip(min=1))[clusters]
    typical = distances[sizes[clusters] > 1]
    limits = np.quantile(typical, [_REJECTION_QUANTILE, 0.5]) * [1, _MIN_REJECTION_RATIO] if len(typical) else [np.inf]
    return Rejector(means[sizes > 0], distances, float(max(limits)))
