"""The whole pipeline on images, as a scikit-learn estimator."""

__lazy_modules__ = ["conceptfilter.encoders", "gcd_trainer.preparation"]

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL import Image
from sklearn.base import BaseEstimator, ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from conceptfilter import ImageList, InputError, defaults, list_images
from conceptfilter.encoders import EmbeddedImages
from conceptfilter.images import parse_label_columns, wrap_image
from conceptfilter.io import encode_document
from conceptfilter.runtime import join_process_group
from gcd_trainer.corrections import has_annotations, read_reviewed_model
from gcd_trainer.inputs import Concepts, FilePath
from gcd_trainer.labels import Label, decode_labels, parse_labels
from gcd_trainer.pipeline import discover_from_images
from gcd_trainer.prediction import Predictor
from gcd_trainer.preparation import prepare_job
from gcd_trainer.presets import PresetName
from gcd_trainer.recipes import Recipe, resolve_recipe
from gcd_trainer.run import documents
from gcd_trainer.run.directory import FileContent, RunDirectory, TrainedModel
from gcd_trainer.run.documents import FORMAT_VERSION, Clusters, EstimatorState
from gcd_trainer.run.outputs import encode_run

type Images = FilePath | Image.Image | Iterable[FilePath | Image.Image | np.ndarray]


class SpectralGCD(TransformerMixin, ClusterMixin, BaseEstimator):
    """Sort partly labelled images into known and new classes.

    `X` is a directory, a manifest, or a sequence of paths, PIL images or uint8 arrays. The parameters are the options
    of `gcd-train`, with `selection` for `--dict`. `concepts` may also be a list of words.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The known labels, then the new classes: their names if labels are text, else the next free numbers.
    names_ : list of str
        The name of each of `classes_`.
    labels_ : ndarray of shape (n_images,)
        One of `classes_` for each image of `fit`. An unreadable image has -1, or None among names.
    """

    def __init__(
        self,
        classes: int | Literal["auto", "known"] = "auto",
        *,
        concepts: Concepts = (),
        selection: FilePath | None = None,
        teacher: str | None = None,
        student: str | None = None,
        encoders: Sequence[str] | None = None,
        preset: PresetName | None = None,
        recipe: str | Recipe = "default",
        epochs: int | None = None,
        seed: int = 0,
        prompt: str | None = None,
        resize: defaults.Resize | None = None,
        device: str | None = None,
    ) -> None:
        self.classes = classes
        self.concepts = concepts
        self.selection = selection
        self.teacher = teacher
        self.student = student
        self.encoders = encoders
        self.preset = preset
        self.recipe = recipe
        self.epochs = epochs
        self.seed = seed
        self.prompt = prompt
        self.resize = resize
        self.device = device

    def fit(self, X: Images, y: Any = None) -> Self:
        """`y` is text or whole numbers, with None, NaN or -1 where unlabelled. A directory or manifest has its own."""
        shard = join_process_group(self.device)
        if shard.world_size > 1:
            raise InputError("SpectralGCD fits in one process; under torchrun, call gcd_trainer.train")
        images, options = _list_images(X, require_labels=y is None), self.get_params()
        labels = images.labels if y is None else parse_labels(y, len(images))
        numbers = [label for label in labels if isinstance(label, int)]
        if numbers:  # "a photo of a 3." describes nothing
            options["recipe"] = replace(resolve_recipe(self.recipe, None, None), add_known_names=False)
        run = discover_from_images(prepare_job(replace(images, labels=_format_labels(labels)), shard, **options))

        cluster_by_path = dict(zip(run.images.paths, run.clusters.assignments, strict=True))
        state = EstimatorState([cluster_by_path.get(path, -1) for path in images.paths])
        if not any(isinstance(label, str) for label in labels):
            # A class whose labelled images are all unreadable is not known, but its number is still reserved.
            known = [int(name) for name in run.config.known_classes]
            first_new = 1 + max(numbers, default=-1)
            state = replace(
                state, numbers=[*known, *range(first_new, first_new + len(run.clusters.names) - len(known))]
            )
        files = encode_run(run, run.summarise()) | {documents.ESTIMATOR: encode_document(state, FORMAT_VERSION)}
        return self._set_state(run.get_model(), state, files)

    def fit_predict(self, X: Images, y: Any = None) -> np.ndarray:
        return self.fit(X, y).labels_

    def transform(self, X: Images) -> np.ndarray:
        """Return the student's unit features, of shape (n_images, width). An unreadable image's row is NaN."""
        embedded, image_count = self._embed_images(X)
        clusterer = self._model.clusterer
        width = clusterer.model_.reference.fusion.widths[0] if clusterer else None
        return _scatter_rows(embedded.embeddings[:, :width], embedded.rows, image_count)

    def predict_proba(self, X: Images) -> np.ndarray:
        """Return probabilities of shape (n_images, n_classes), ordered as `classes_`; NaN for an unreadable image."""
        embedded, image_count = self._embed_images(X)
        return _scatter_rows(
            self._get_predictor().classify_features(embedded.embeddings)[0], embedded.rows, image_count
        )

    def predict(self, X: Images) -> np.ndarray:
        """Return one of `classes_` for each image; -1 or None if it is unreadable or resembles no class."""
        embedded, image_count = self._embed_images(X)
        probabilities, is_rejected = self._get_predictor().classify_features(embedded.embeddings)
        clusters = np.full(image_count, -1)
        clusters[embedded.rows] = np.where(is_rejected, -1, probabilities.argmax(axis=1))
        return decode_labels(self.classes_, clusters)

    def save(self, directory: FilePath, *, overwrite: bool = False) -> None:
        """Write a run directory, with its report, which `load` and `gcd-predict` open."""
        check_is_fitted(self)
        with RunDirectory(Path(directory), overwrite) as run_directory:
            run_directory.replace_run(self._files)

    @classmethod
    def load(cls, directory: FilePath, *, student: str | None = None, device: str | None = None) -> Self:
        """Open a run that `save` or `gcd-train` wrote. For the latter, `labels_` covers the readable images.

        `student` names the run's pretrained student model if it has moved.
        """
        run = RunDirectory(Path(directory))
        model, files = read_reviewed_model(run.path), run.read_files()
        settings = model.config.settings
        if not (settings.student and settings.recipe):
            raise InputError(f"{directory} was made with --embeddings; open it with CategoryDiscovery.load")
        state = EstimatorState(model.clusters.assignments)
        if documents.ESTIMATOR in files:
            state = run.read_document(documents.ESTIMATOR, EstimatorState)
            if has_annotations(run.path):
                state = _update_state(state, run.read_document(documents.CLUSTERS, Clusters).names, model.clusters)
        options = {name: getattr(settings, name) for name in ("teacher", "recipe", "seed", "resize")}
        options["encoders"] = [encoder.name for encoder in settings.encoders]
        estimator = cls(settings.classes or "auto", student=student or settings.student, device=device, **options)
        return estimator._set_state(model, state, files)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_predictor": None}

    def _set_state(self, model: TrainedModel, state: EstimatorState, files: dict[str, FileContent]) -> Self:
        self.names_ = model.clusters.names
        self.classes_ = np.array(self.names_, object) if state.numbers is None else np.array(state.numbers)
        self.labels_ = decode_labels(self.classes_, np.array(state.clusters))
        self._model, self._files, self._student_name = model, files, self.student
        self._predictor: Predictor | None = None
        return self

    def _embed_images(self, X: Images) -> tuple[EmbeddedImages, int]:
        check_is_fitted(self)
        images = _list_images(X)
        return self._get_predictor().embed_images(images.paths), len(images)

    def _get_predictor(self) -> Predictor:
        self._predictor = self._predictor or Predictor(self._model, self._student_name, self.device)
        return self._predictor


def _update_state(state: EstimatorState, first_names: list[str], reviewed: Clusters) -> EstimatorState:
    """Apply a review. Unreadable images keep their rows, and numeric labels stay numbers unless text was given."""
    assignments = iter(reviewed.assignments)
    clusters = [next(assignments) if cluster >= 0 else -1 for cluster in state.clusters]
    if state.numbers is None:
        return EstimatorState(clusters)
    numbers = dict(zip(first_names, state.numbers, strict=True))
    given = {name: int(name) for name in reviewed.names if name.isdecimal()}
    if not all(name in numbers or name in given or name.startswith("cluster ") for name in reviewed.names):
        return EstimatorState(clusters)
    # A new cluster keeps its number, unless the review gave that to a class.
    numbers = {name: number for name, number in numbers.items() if number not in given.values()} | given
    unused = count(1 + max(*state.numbers, *given.values()))
    labels = [numbers[name] if name in numbers else next(unused) for name in reviewed.names]
    return EstimatorState(clusters, labels if len(set(labels)) == len(labels) else None)


def _list_images(X: Images, require_labels: bool = False) -> ImageList:
    if isinstance(X, str | os.PathLike):
        return list_images(X, single=True, require_labels=require_labels)
    is_one_image = isinstance(X, np.ndarray) and X.shape[2:] in ((3,), (4,))
    items = [X] if isinstance(X, Image.Image) or is_one_image else X
    sources = [wrap_image(item, index) for index, item in enumerate(items)]
    if not sources:
        raise InputError("X contains no images")
    return ImageList(sources, [None] * len(sources), [None] * len(sources))


def _format_labels(labels: Iterable[Label]) -> list[str | None]:
    """Return labels as text. Numbers are padded with zeros, so that they keep their order."""
    labels = list(labels)
    width = max((len(str(label)) for label in labels if isinstance(label, int)), default=0)
    return parse_label_columns(["" if label is None else str(label).zfill(width) for label in labels], [])[0]


def _scatter_rows(values: np.ndarray, rows: list[int], row_count: int) -> np.ndarray:
    result = np.full((row_count, values.shape[1]), np.nan, np.float32)
    result[rows] = values
    return result
