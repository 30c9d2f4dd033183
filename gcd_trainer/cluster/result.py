"""The final cluster of each image."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gcd_trainer.cluster.kmeans import assign_clusters, compute_centroids, group_rows
from gcd_trainer.cluster.model import ClusterModel

_CENTROID_SAMPLE_SIZE = 100


@dataclass(frozen=True)
class ClusteringResult:
    model: ClusterModel
    clusters: np.ndarray  # (n_images,): -1 for junk
    confidence: np.ndarray  # (n_images,)

    @classmethod
    def from_model(cls, model: ClusterModel, probabilities: np.ndarray | None = None) -> Self:
        """`probabilities` of another classifier with the same classes replace the model's own."""
        if probabilities is None:
            return cls(model, model.clusters, model.confidence)
        clusters = assign_clusters(probabilities, model.labels)
        return cls(model, clusters, probabilities[np.arange(len(clusters)), clusters])

    @property
    def labels(self) -> np.ndarray:
        return self.model.labels

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The rows of each cluster, by descending confidence."""
        return group_rows(self.clusters, self.model.class_count, -self.confidence)

    @cached_property
    def is_known(self) -> np.ndarray:
        """A mask of the clusters that have a labelled row."""
        return np.bincount(self.labels[self.labels >= 0], minlength=self.model.class_count) > 0

    @cached_property
    def centroid_cosines(self) -> np.ndarray:
        rows = np.concatenate([members[:: 1 + len(members) // _CENTROID_SAMPLE_SIZE] for members in self.members])
        features = self.model.reference.smooth_rows(rows)
        centroids = compute_centroids(features, self.clusters[rows], self.model.class_count)
        return centroids @ centroids.T

    def find_suspected_label_errors(self, initial: ClusterModel) -> list[tuple[int, int]]:
        """List (row, likelier cluster). The student memorises wrong labels, so the clustering before it judges them."""
        suspects = [
            (row, int(np.bincount(self.clusters[initial.clusters == cluster], minlength=1).argmax()))
            for row, cluster in initial.find_suspected_label_errors()
        ]
        return [(row, cluster) for row, cluster in suspects if cluster != self.labels[row]]

    def find_nearest_clusters(self, is_candidate: np.ndarray) -> list[int | None]:
        """Return for each cluster the most similar other one among the candidates, if there is any."""
        cosines = np.where(is_candidate & ~np.eye(len(is_candidate), dtype=bool), self.centroid_cosines, -2)
        return [int(row.argmax()) if row.max() > -2 else None for row in cosines]
