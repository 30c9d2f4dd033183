"""A fitted clustering after further labels.

An update starts from the original fit, so its result depends on the labels alone, and not on their order. The
clusters of that fit, and parts of them, take the class that their labelled rows vote for.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from gcd_trainer.cluster import space
from gcd_trainer.cluster.kmeans import compute_centroids, group_rows, normalise_rows, split_in_two
from gcd_trainer.cluster.mixture import add_discriminant, fit_mixture
from gcd_trainer.cluster.model import ClusterModel
from gcd_trainer.cluster.sampling import MIN_SAMPLE_SIZE, sample_evenly

_MIN_SPLIT_SIZE = 12
_ITERATION_COUNT = 2
_MAX_RESCORED_VALUES, _MAX_CONFIDENCE_CHANGE = 2 * 10**7, 0.2  # beyond this many rows x classes, not all are rescored
_SCATTER_PRIOR_COUNT = 400
_MAX_DISCRIMINANT_WEIGHT, _ANSWERS_PER_CLASS_AT_HALF_WEIGHT = 0.7, 3
# A vote is near 1 for a central row, and near 0 for a marginal one.
_MIN_VOTES_TO_JOIN_CLUSTER, _MIN_VOTES_TO_TAKE_PART = 1.2, 0.5
_MIN_CONFIDENCE_TO_NAME_CLUSTER = 0.4


@dataclass(frozen=True)
class Evidence:
    """What is known about the rows. Class indices are below `class_count`, or -1."""

    labels: np.ndarray
    anchors: np.ndarray  # the class of rows that tie a name to a cluster; unlike labels, they can be overridden
    exclusions: np.ndarray  # (n, 2): a row, and a class that it is not of
    is_junk: np.ndarray
    class_count: int

    @property
    def labels_and_anchors(self) -> np.ndarray:
        return np.where(self.labels >= 0, self.labels, self.anchors)

    def renumber_classes(self, indices: np.ndarray) -> Evidence:
        lookup = np.append(indices, -1)
        rows, classes = self.exclusions.T
        exclusions = np.column_stack([rows, lookup[classes]])
        return replace(self, labels=lookup[self.labels], anchors=lookup[self.anchors], exclusions=exclusions)


class ModelUpdater:
    """Splits each cluster of `base` into `parts`, which labels can detach from it."""

    def __init__(self, base: ClusterModel) -> None:
        self.base, reference = base, base.reference
        self.parts = np.zeros(len(base.labels), int)
        self._centrality = np.zeros(len(base.labels))
        is_sampled = np.isin(np.arange(len(base.labels)), reference.rows, kind="table")
        parents: list[int] = []
        for cluster, members in enumerate(group_rows(base.clusters, base.class_count)):
            features = reference.smooth_rows(members)
            sample = features[is_sampled[members]] if is_sampled[members].any() else features
            centroids = _split_cluster(sample, max_size=2 * len(reference.rows) / base.class_count)
            cosines = features @ centroids.T
            self.parts[members] = len(parents) + cosines.argmax(axis=1)
            best = cosines.max(axis=1)
            if len(members):
                self._centrality[members] = expit(1.5 * (best - best.mean()) / (best.std() + 1e-6))
            parents += [cluster] * len(centroids)
        self._parents = np.array(parents)

    def update_model(self, evidence: Evidence) -> tuple[ClusterModel, np.ndarray]:
        """Return the new model, and the index in it of each class of `evidence`. The clusters of `base` keep theirs."""
        base, reference = self.base, self.base.reference
        part_classes, indices = self._assign_part_classes(evidence)
        class_count = max(base.class_count, indices.max(initial=0) + 1)
        evidence = evidence.renumber_classes(indices)
        labels = evidence.labels_and_anchors

        # A burst counts once, unless its frames have different labels.
        labelled = np.flatnonzero(labels >= 0)
        labelled = labelled[
            np.unique(reference.bursts[labelled] * class_count + labels[labelled], return_index=True)[1]
        ]
        others = reference.rows[
            ~evidence.is_junk[reference.rows] & ~np.isin(reference.rows, reference.bursts[labelled])
        ]
        rows = np.union1d(labelled[sample_evenly(labels[labelled], max(MIN_SAMPLE_SIZE, class_count))], others)
        if not len(rows):
            rows = reference.rows
        answer_count = np.count_nonzero((evidence.labels[rows] >= 0) & (base.labels[rows] < 0))

        width = len(base.metric)
        weight = answer_count / (answer_count + _SCATTER_PRIOR_COUNT)
        scatter = space.add_label_scatter(
            np.eye(width) / width, reference.features[rows], evidence.labels[rows], weight
        )
        metric = space.compute_whitening(scatter)
        model = replace(base, labels=evidence.labels, exclusions=evidence.exclusions, metric=metric)
        features = normalise_rows(reference.smooth_rows(rows) @ metric)
        votes = model.count_votes(rows, class_count)

        components, classes = self._create_components(rows, part_classes, labels, class_count)
        mixture = fit_mixture(features, labels[rows], votes, components, classes, _ITERATION_COUNT)
        typical_score = mixture.compute_typical_score(features)
        weight = answer_count / (answer_count + _ANSWERS_PER_CLASS_AT_HALF_WEIGHT * base.class_count)
        mixture = add_discriminant(mixture, features, labels[rows], votes, _MAX_DISCRIMINANT_WEIGHT * weight)
        model = replace(model, mixture=mixture, typical_score=typical_score)
        model = (
            model.assign_rows()
            if len(labels) * class_count <= _MAX_RESCORED_VALUES
            else self._assign_affected_rows(model)
        )
        return replace(model, clusters=np.where(evidence.is_junk, -1, model.clusters)), indices

    def _assign_affected_rows(self, model: ClusterModel) -> ClusterModel:
        """Classify the sample again, and of the other rows those with a neighbour or an answer that has changed."""
        base, reference = self.base, self.base.reference
        model = model.assign_rows(reference.rows)
        is_changed = (model.clusters != base.clusters) | (model.labels != base.labels)
        is_changed |= np.abs(model.confidence - base.confidence) > _MAX_CONFIDENCE_CHANGE
        is_changed[model.exclusions[:, 0]] = True
        is_changed[reference.bursts[is_changed]] = True
        is_affected = is_changed[reference.bursts] | (reference.averaging @ is_changed.astype(np.float32) > 0)
        is_affected[reference.rows] = False
        return model.assign_rows(np.flatnonzero(is_affected | (reference.neighbours.shape[1] == 0)))

    def _assign_part_classes(self, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        """Return each part's class, and the index of each class of `evidence`: its main cluster's, or a new one."""
        base = self.base
        labels = evidence.labels_and_anchors
        class_count = max(evidence.class_count, 1)
        rows = np.flatnonzero(labels >= 0)
        is_certain = (base.labels[rows] >= 0) | (evidence.anchors[rows] == labels[rows])

        def count_votes(groups: np.ndarray, group_count: int, weights: np.ndarray) -> np.ndarray:
            cells = groups[rows] * class_count + labels[rows]
            weights = np.where(is_certain, 1, weights[rows])
            return np.bincount(cells, weights, group_count * class_count).reshape(group_count, class_count)

        votes = count_votes(base.clusters, base.class_count, self._centrality)
        support = count_votes(base.clusters, base.class_count, base.confidence)
        winners, clusters = votes.argmax(axis=1), np.arange(base.class_count)
        is_strongest = np.where(winners == winners[:, None], votes.max(axis=1), -1).argmax(axis=1) == clusters
        is_named = is_strongest & (support[clusters, winners] >= _MIN_CONFIDENCE_TO_NAME_CLUSTER)
        is_taken = is_named | (votes.max(axis=1) >= _MIN_VOTES_TO_JOIN_CLUSTER)
        indices = np.full(class_count, -1)
        indices[winners[is_taken & is_strongest]] = clusters[is_taken & is_strongest]
        indices[indices < 0] = base.class_count + np.arange(np.count_nonzero(indices < 0))
        inherited = np.where(is_taken, indices[winners], clusters)[self._parents]

        votes = count_votes(self.parts, len(self._parents), self._centrality)
        inherited_votes = is_taken[self._parents] * votes[np.arange(len(votes)), winners[self._parents]]
        is_detached = votes.max(axis=1) - inherited_votes >= _MIN_VOTES_TO_TAKE_PART
        return np.where(is_detached, indices[votes.argmax(axis=1)], inherited), indices[: evidence.class_count]

    def _create_components(
        self, rows: np.ndarray, part_classes: np.ndarray, labels: np.ndarray, class_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's component and each component's class. A class has one for each cluster that it is in."""
        keys, part_components = np.unique(part_classes * self.base.class_count + self._parents, return_inverse=True)
        classes = keys // self.base.class_count
        is_extra = np.diff(classes, prepend=-1) == 0
        indices = np.where(is_extra, class_count + np.cumsum(is_extra) - 1, classes)
        parts, labels = self.parts[rows], labels[rows]
        is_moved = (labels >= 0) & (labels != part_classes[parts])
        components = np.where(is_moved, labels, indices[part_components[parts]])
        return components, np.append(range(class_count), classes[is_extra])


def _split_cluster(features: np.ndarray, max_size: float) -> np.ndarray:
    """Return the centroids of two parts, or of more if those exceed `max_size`, or of one if the rows are few."""
    parts = split_in_two(features) if len(features) >= _MIN_SPLIT_SIZE else np.zeros(len(features), int)
    if not parts.any():
        return compute_centroids(features, parts, 1)
    halves = [features[parts == part] for part in (0, 1)]
    return np.vstack(
        [
            _split_cluster(half, max_size) if len(half) > max_size else normalise_rows(half.mean(axis=0, keepdims=True))
            for half in halves
        ]
    )
