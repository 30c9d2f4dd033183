"""Computes what a run of an older format lacks for review: features, a clusterer and the images' digests."""

__lazy_modules__ = ["gcd_trainer.prediction"]

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from conceptfilter import Embeddings, ImageList, InputError, list_images
from conceptfilter.io import find_table, pick_cells, read_text
from conceptfilter.runtime import log
from gcd_trainer.discovery import CategoryDiscovery
from gcd_trainer.prediction import Predictor
from gcd_trainer.run import documents
from gcd_trainer.run.directory import RunDirectory, TrainedModel
from gcd_trainer.run.outputs import compute_image_digests, encode_review_files
from gcd_trainer.run.reviewed import locate_images


def upgrade_run(path: Path, image_root: str | os.PathLike[str] | None, student: str | None) -> None:
    """Add files to the run, and change none of its results."""
    if (path / documents.IMAGES).exists():
        return
    with RunDirectory(path) as directory:
        model = directory.read_model()
        images = _read_images(path, model, image_root)
        if (path / documents.EMBEDDINGS).exists():
            features = np.asarray(Embeddings.load(path / documents.EMBEDDINGS, "image").vectors)
        else:
            log.info(f"{path} is from an earlier release. Computing its features, once.")
            embedded = Predictor(model, student).embed_images(images.paths)
            if embedded.skipped:
                raise InputError(
                    f"the run's image {next(iter(embedded.skipped))} is missing; if it has moved, give --image-root DIR"
                )
            features = embedded.embeddings
        # These runs number their known classes in sorted order, as `fit` does, unless one has no label here.
        names, clusters = model.clusters.names, np.array(model.clusters.assignments)
        order = sorted(range(len(names)), key=lambda cluster: names[cluster] not in images.known_classes)
        clusters = np.argsort(order)[clusters]
        clusterer = CategoryDiscovery(len(names)).fit(features, images.labels, initial_clusters=clusters)
        clusterer.set_model(replace(clusterer.model_, clusters=clusters), [names[cluster] for cluster in order])
        directory.write_files(
            encode_review_files(images, {}, compute_image_digests(images), features, clusterer, model.config)
        )
        _adopt_predictions(directory)


def _adopt_predictions(directory: RunDirectory) -> None:
    """The earliest runs have no digest of their table, which a review rewrites. Keep a copy in case of edits."""
    path, copy = directory.path / documents.PREDICTIONS, directory.path / "predictions-before-review.csv"
    if documents.PREDICTIONS not in directory.lock() and not copy.exists():
        directory.write_files({documents.PREDICTIONS: path.rename(copy).read_bytes()})


def _read_images(path: Path, model: TrainedModel, image_root: str | os.PathLike[str] | None) -> ImageList:
    """The labels are those in `corrections.csv` that agree with the run. `--apply` adds any others."""
    table = path / documents.PREDICTIONS
    text = read_text(table, "utf-8", "surrogateescape")
    keys, rows = find_table(table, text, lambda keys: "path" in keys) or ([], [])
    cells = [pick_cells(table, keys, row, ["path", "cluster"]) for row in rows]
    if [cluster for _, cluster in cells] != list(map(str, model.clusters.assignments)):
        raise InputError(f"{table} was edited, so the run's images are unknown; repeat its gcd-train command")
    paths = list(map(Path, locate_images([name for name, _ in cells], path, image_root)))
    images = ImageList([*paths], [None] * len(paths), [None] * len(paths))
    if not (path / documents.CORRECTIONS).exists():
        return images
    manifest = list_images(path / documents.CORRECTIONS, image_root=image_root, require_files=False)
    labels, truth = (dict(zip(manifest.paths, column, strict=True)) for column in (manifest.labels, manifest.truth))
    names = [model.clusters.names[cluster] for cluster in model.clusters.assignments]
    is_known = set(model.config.known_classes).__contains__
    given = [
        name if labels.get(path) == name and is_known(name) else None for path, name in zip(paths, names, strict=True)
    ]
    return replace(images, labels=given, truth=[truth.get(path) for path in paths])
