"""The rows of `predictions.csv`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gcd_trainer.cluster.result import ClusteringResult

LABELLED, PREDICTED, REJECTED, JUNK = "labelled", "predicted", "rejected", "junk"


def build_prediction_rows(
    paths: Sequence[object], result: ClusteringResult, names: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the rows for the images of a run."""
    statuses = np.select([result.labels >= 0, result.clusters >= 0], [LABELLED, PREDICTED], JUNK).tolist()
    confidence = np.where(result.clusters >= 0, result.confidence, 0)
    return format_prediction_rows(paths, result.clusters, confidence, statuses, names, result.is_known)


def format_prediction_rows(
    paths: Sequence[object],
    clusters: np.ndarray,
    confidence: np.ndarray,
    statuses: Sequence[str],
    names: Sequence[str],
    is_known: np.ndarray,
) -> list[dict[str, Any]]:
    return [
        {
            "path": str(path),
            "cluster": cluster,
            "name": names[cluster] if cluster >= 0 else "",
            "known": cluster >= 0 and bool(is_known[cluster]),
            "confidence": round(value, 4),
            "status": status,
        }
        for path, cluster, value, status in zip(paths, clusters.tolist(), confidence.tolist(), statuses, strict=True)
    ]
