"""From the results of the pipeline to the contents of a run's files."""

__lazy_modules__ = ["gcd_trainer.run.curves", "gcd_trainer.run.report"]

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conceptfilter import ImageList
from conceptfilter.images import create_unaugmented_views
from conceptfilter.io import (
    ImageRows,
    Origin,
    Sidecar,
    encode_document,
    encode_json,
    encode_matrix_sidecar,
    encode_table,
)
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.discovery import CategoryDiscovery
from gcd_trainer.run import documents
from gcd_trainer.run.corrections_table import build_correction_rows
from gcd_trainer.run.curves import render_curves
from gcd_trainer.run.directory import FileContent, TrainedModel
from gcd_trainer.run.documents import FORMAT_VERSION, Clusters, Config, ImageRecords
from gcd_trainer.run.report import render_report
from gcd_trainer.run.summary import RunSummary
from gcd_trainer.run.tables import build_prediction_rows


@dataclass(frozen=True)
class Run:
    """A finished run in memory."""

    config: Config
    images: ImageList  # the readable ones
    skipped: dict[str, str]
    digests: list[str]
    embeddings: np.ndarray  # on which `clusterer` was fitted
    clusterer: CategoryDiscovery
    result: ClusteringResult
    clusters: Clusters
    scores: dict[str, Any]
    checkpoint: Checkpoint | None = None
    extra_files: dict[str, bytes] = field(default_factory=dict)

    def get_model(self) -> TrainedModel:
        clusterer = self.clusterer if self.config.classifier == "clusterer" else None
        return TrainedModel(self.config, self.clusters, self.checkpoint, clusterer)

    def summarise(self) -> RunSummary:
        config = self.config
        result = self.result
        known_count = len(self.config.known_classes)
        metrics = self.scores | {
            "images": len(self.images),
            "labelled": len(self.images.labelled_rows),
            "classes": len(self.clusters.names),
            "known_classes": known_count,
            "concepts": len(config.concepts),
            "epochs": len(self.checkpoint.history) if self.checkpoint else 0,
            "skipped": len(self.skipped),
            "classes_estimated": config.settings.classes is None,
        }
        predictions = build_prediction_rows(self.images.paths, result, self.clusters.names)
        return RunSummary(config.concepts, predictions, metrics)


def encode_run(run: Run, summary: RunSummary) -> dict[str, FileContent]:
    """Return the content of each file, by name."""
    images, config = run.images, run.config
    files = run.extra_files | (encode_checkpoint(run.checkpoint) if run.checkpoint else {})
    if run.checkpoint:
        files[documents.CURVES] = render_curves(run.checkpoint.history)
    if run.skipped:
        files[documents.SKIPPED] = encode_table(
            [{"path": path, "reason": reason} for path, reason in run.skipped.items()]
        )
    return {
        **files,
        **encode_results(images, run.result, run.clusters, summary, files.get(documents.CURVES)),
        **encode_review_files(images, run.skipped, run.digests, run.embeddings, run.clusterer, config),
        documents.CONFIG: encode_document(config, FORMAT_VERSION),
        documents.CLUSTERS: encode_document(run.clusters, FORMAT_VERSION),
    }


def encode_review_files(
    images: ImageList,
    skipped: dict[str, str],
    digests: list[str],
    embeddings: np.ndarray,
    clusterer: CategoryDiscovery,
    config: Config,
) -> dict[str, FileContent]:
    """Return the files from which a run is reclustered without a model."""
    origin = Origin(config.embedding_model, images=images.source, encoding=images.encoding)
    rows = ImageRows([str(path) for path in images.paths], images.labelled_rows, skipped)
    return {
        documents.EMBEDDINGS: embeddings,
        documents.EMBEDDINGS_SIDECAR: encode_matrix_sidecar(embeddings, Sidecar("image embeddings", origin, rows=rows)),
        documents.CLUSTERER: clusterer.encode(),
        documents.IMAGES: encode_document(ImageRecords(digests, images.truth), FORMAT_VERSION),
    }


def encode_results(
    images: ImageList, result: ClusteringResult, clusters: Clusters, summary: RunSummary, curves: bytes | None
) -> dict[str, bytes]:
    """Return the files that a review changes."""
    return {
        documents.PREDICTIONS: encode_table(summary.predictions),
        documents.CORRECTIONS: encode_table(build_correction_rows(images, result, summary.predictions)),
        documents.METRICS: encode_json(summary.metrics),
        documents.REPORT: render_report(images.paths, result, clusters, summary.metrics, curves),
    }


def compute_image_digests(images: ImageList) -> list[str]:
    """An image without a file is identified by its path."""
    return [view.digest for view in create_unaugmented_views(images.paths)]


def encode_checkpoint(checkpoint: Checkpoint) -> dict[str, bytes]:
    return {documents.CHECKPOINT: checkpoint.encode(), documents.LOG: encode_table(checkpoint.history)}
