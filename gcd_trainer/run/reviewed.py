"""A finished run, opened for review: its first pass, its annotations, and the files that follow from both."""

import json
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from conceptfilter import ImageList, InputError
from conceptfilter.images import locate_files
from conceptfilter.io import encode_sidecar, read_sidecar
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.discovery import CategoryDiscovery
from gcd_trainer.labels import decode_labels
from gcd_trainer.run import documents
from gcd_trainer.run.annotation_log import AnnotationLog
from gcd_trainer.run.directory import RunDirectory, TrainedModel
from gcd_trainer.run.documents import Clusters, ImageRecords
from gcd_trainer.run.outputs import encode_results
from gcd_trainer.run.summary import RunSummary
from gcd_trainer.run.tables import build_prediction_rows
from gcd_trainer.scoring import Scorer

_PATH_SAMPLE_SIZE = 20


class ReviewedRun:
    """`image_root` is where the images are, if they have moved."""

    def __init__(self, path: Path, image_root: str | os.PathLike[str] | None = None) -> None:
        directory = RunDirectory(path)
        self.path, self.model = path, directory.read_model()
        self.clusterer = self.model.clusterer or CategoryDiscovery.load(path)
        clusterer_digests = directory.read_digests().get(documents.CLUSTERER, [])
        self._first_pass_digest = clusterer_digests[:1]
        # Whether the last training replaced another first pass, or wrote the only one.
        self.was_retrained = set(self._first_pass_digest).isdisjoint(clusterer_digests[1:])
        records = directory.read_document(documents.IMAGES, ImageRecords)
        self.paths = locate_images(self._read_paths(), path, image_root)
        self.image_root = image_root
        self.digests, self._truth = records.digests, records.truth
        self.history = AnnotationLog(path / documents.ANNOTATIONS, records.digests, self.paths)
        if image_root:
            self._store_paths()

    @cached_property
    def images(self) -> ImageList:
        labels = decode_labels(self.clusterer.classes_, self.clusterer.model_.labels).tolist()
        return ImageList([*map(Path, self.paths)], labels, self._truth)

    def get_model(self, estimator: CategoryDiscovery) -> TrainedModel:
        """Return the run's model with `estimator`, a learner's, in place of the first pass."""
        first_pass, names = self.model.clusters, estimator.classes_.tolist()
        padding: list[list[str]] = [[]] * (len(names) - len(first_pass.names))
        is_unchanged = [name == old_name for name, old_name in zip(names, first_pass.names, strict=False)]
        runners_up = [
            words if is_kept else [] for words, is_kept in zip(first_pass.runners_up, is_unchanged, strict=True)
        ]
        model, first_labels = estimator.model_, self.clusterer.model_.labels
        suspects = [pair for pair in first_pass.suspects if model.labels[pair[0]] == first_labels[pair[0]]]
        clusters = Clusters(
            names, runners_up + padding, first_pass.distinctive + padding, model.clusters.tolist(), suspects
        )
        return replace(self.model, clusters=clusters, clusterer=estimator)

    def write_results(self, estimator: CategoryDiscovery) -> RunSummary:
        """Rewrite the tables, the metrics and the report."""
        result = ClusteringResult.from_model(estimator.model_)
        clusters = self.get_model(estimator).clusters
        predictions = build_prediction_rows(self.paths, result, clusters.names)
        with RunDirectory(self.path) as directory:
            if directory.lock().get(documents.CLUSTERER, [])[:1] != self._first_pass_digest:
                raise InputError(
                    f"{self.path} was trained again; open it again to see the new run, which keeps your answers"
                )
            metrics = json.loads((self.path / documents.METRICS).read_bytes())
            metrics |= Scorer(self.images).compute_metrics(result)
            metrics |= {
                "skipped": metrics.get("skipped", 0),
                "classes_estimated": self.model.config.settings.classes is None,
                "labelled": int(np.count_nonzero(result.labels >= 0)),
                "classes": sum(len(rows) > 0 for rows in result.members),
                "known_classes": int(result.is_known.sum()),
            }
            summary = RunSummary(self.model.config.concepts, predictions, metrics)
            curves = self.path / documents.CURVES
            directory.write_files(
                encode_results(self.images, result, clusters, summary, curves.read_bytes() if curves.exists() else None)
            )
        return summary

    def _read_paths(self) -> list[str]:
        rows = read_sidecar(self.path / documents.EMBEDDINGS, "image embeddings").rows
        if rows is None:
            raise InputError(f"{self.path / documents.EMBEDDINGS_SIDECAR} is missing; repeat the gcd-train command")
        return rows.paths

    def _store_paths(self) -> None:
        sidecar = read_sidecar(self.path / documents.EMBEDDINGS, "image embeddings")
        assert sidecar.rows
        sidecar = replace(sidecar, rows=replace(sidecar.rows, paths=self.paths))
        with RunDirectory(self.path) as directory:
            directory.write_files({documents.EMBEDDINGS_SIDECAR: encode_sidecar(sidecar)})


def locate_images(paths: list[str], run_path: Path, image_root: str | os.PathLike[str] | None) -> list[str]:
    """Return where each recorded image is now, or its recorded path if it is missing."""
    if not image_root and any(map(os.path.exists, paths[:: 1 + len(paths) // _PATH_SAMPLE_SIZE])):
        return paths
    located = locate_files(paths, run_path.absolute(), Path(image_root).absolute() if image_root else None)
    if image_root and not any(located):
        raise InputError(f"{image_root} does not contain the run's images, such as {paths[0]}")
    return [str(found or path) for found, path in zip(located, paths, strict=True)]
