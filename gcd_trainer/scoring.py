"""Clustering accuracy (eq. 12). This, and the analyses, are the only uses of `truth`."""

__lazy_modules__ = ["gcd_trainer.cluster.result", "scipy.optimize"]

from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from conceptfilter import ImageList
from gcd_trainer.cluster.result import ClusteringResult

PARTS = ("all", "old", "new")
_CONFIDENCE_BANDS = (0, 0.3, 0.5, 0.7, 0.9, 1)

Scores = dict[str, float | None]


def cluster_accuracy(
    clusters: Sequence[int] | np.ndarray,
    truth: Sequence[Hashable],
    known_classes: Collection[Hashable],
    held: Mapping[int, Hashable] | None = None,
) -> Scores:
    """Return All, Old and New in per cent, from one matching of clusters to classes. None for an empty part.

    `held` ties some clusters to their classes, and only the rest are matched. Cluster -1 is always wrong.

    Examples
    --------
    >>> cluster_accuracy([0, 0, 1, 0], ["cat", "cat", "fox", "fox"], known_classes={"cat"})
    {'all': 75.0, 'old': 100.0, 'new': 50.0}
    """
    correct = _find_correct_rows(clusters, truth, held or {})
    return split_accuracy(correct, np.array([name in known_classes for name in truth]))


def _find_correct_rows(
    clusters: Sequence[int] | np.ndarray, truth: Sequence[Hashable], held: Mapping[int, Hashable]
) -> np.ndarray:
    class_indices = {name: index for index, name in enumerate(dict.fromkeys([*truth, *held.values()]))}
    actual = np.array([class_indices[name] for name in truth])
    predicted = np.asarray(clusters)
    counts = np.zeros((max([0, predicted.max(), *held]) + 1, len(class_indices)))
    np.add.at(counts, (predicted, actual), predicted >= 0)
    counts[list(held), [class_indices[name] for name in held.values()]] += 2 * len(actual)  # outweighs any other match
    matched_clusters, matched_classes = linear_sum_assignment(counts, maximize=True)
    class_of_cluster = np.full(len(counts), -1)
    class_of_cluster[matched_clusters] = matched_classes
    return (class_of_cluster[predicted] == actual) & (predicted >= 0)


def split_accuracy(correct: np.ndarray, old: np.ndarray) -> Scores:
    parts = zip(PARTS, (correct, correct[old], correct[~old]), strict=True)
    return {part: _compute_percentage(is_correct) for part, is_correct in parts}


class Scorer:
    """Scores the cluster of each image, on the unlabelled images whose truth is given: `rows`."""

    def __init__(self, images: ImageList) -> None:
        self.rows = [row for row, truth in enumerate(images.truth) if truth is not None and images.labels[row] is None]
        self._truth, self._known = images.take(self.rows).truth, images.known_classes
        self._unlabelled = np.array([label is None for label in images.labels])

    def score_clusters(self, clusters: np.ndarray) -> Scores:
        return cluster_accuracy(clusters[self.rows], self._truth, set(self._known))

    def score_with_known_classes_held(self, clusters: np.ndarray) -> Scores:
        """Score with each known class held to its own label, as a user reads the result."""
        return cluster_accuracy(clusters[self.rows], self._truth, set(self._known), dict(enumerate(self._known)))

    def compute_metrics(self, result: ClusteringResult) -> dict[str, Any]:
        """Return the scores of `metrics.json`. Without truth, only the number of images in each confidence band."""
        clusters, confidence = result.clusters, result.confidence
        correct = _find_correct_rows(clusters[self.rows], self._truth, {}) if self.rows else np.zeros(0, bool)
        band_indices = np.digitize(confidence, _CONFIDENCE_BANDS[1:-1])
        bands = [
            {
                "from": low,
                "to": high,
                "images": int(np.sum(band_indices[self._unlabelled] == band)),
                "accuracy": _compute_percentage(correct[band_indices[self.rows] == band]),
            }
            for band, (low, high) in enumerate(pairwise(_CONFIDENCE_BANDS))
        ]
        metrics: dict[str, Any] = {"confidence_bands": bands, "scored": len(self.rows)}
        if not self.rows:
            return metrics
        classes = np.unique(np.array(self._truth, str), return_inverse=True)[1]
        per_class = _compute_percentage(np.bincount(classes, correct) / np.bincount(classes))
        return (
            self.score_clusters(clusters)
            | {"per_class": per_class, "known_held": self.score_with_known_classes_held(clusters)}
            | metrics
        )


def _compute_percentage(is_correct: np.ndarray) -> float | None:
    return 100 * float(is_correct.mean()) if len(is_correct) else None


def format_scores(scores: Mapping[str, float | None]) -> str:
    return " / ".join(f"{part.title()} {'-' if scores[part] is None else f'{scores[part]:.1f}'}" for part in PARTS)


def summarise_seeds(runs: Mapping[int, Mapping[str, float | None]]) -> list[dict[str, object]]:
    """Return table rows: each seed's scores, then their mean and sample standard deviation."""
    parts = [part for part in PARTS if all(scores[part] is not None for scores in runs.values())]
    table = np.array([[scores[part] for part in parts] for scores in runs.values()], float)
    rows = [*zip(runs, table, strict=True), ("mean", table.mean(axis=0)), ("std", table.std(axis=0, ddof=1))]
    return [{"seed": seed} | dict(zip(parts, values.round(1).tolist(), strict=True)) for seed, values in rows]
