"""Classifying further images with a finished run."""

__lazy_modules__ = ["conceptfilter.clip", "conceptfilter.encoders", "gcd_trainer.student.inference"]

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from conceptfilter import Embeddings, InputError
from conceptfilter.clip import Clip
from conceptfilter.encoders import EmbeddedImages, ImageEmbedder, PretrainedEncoder, create_image_encoder
from conceptfilter.images import ImageSource, create_unaugmented_views
from gcd_trainer.cluster.kmeans import compute_class_probabilities
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.run.directory import TrainedModel
from gcd_trainer.run.tables import PREDICTED, REJECTED, format_prediction_rows
from gcd_trainer.settings import ModelSettings
from gcd_trainer.student.inference import TrainedStudent


class Predictor:
    """Needs neither the teacher nor the training images. `student` names the pretrained student if it has moved."""

    def __init__(self, model: TrainedModel, student: str | None = None, device: str | None = None) -> None:
        self._model, self._student_name, self._device = model, student, device

    def embed_images(self, sources: Sequence[ImageSource]) -> EmbeddedImages:
        """Return the features of the readable images: the student's, followed by those of the run's other sources."""
        config = self._model.config
        embedded = self._student.embed_views(
            create_unaugmented_views(sources), config.has_frozen_source, self._embedders
        )
        others = [embedder.embed_views(embedded.views).embeddings for embedder in self._embedders]
        return replace(embedded, embeddings=np.hstack([embedded.embeddings, *others]))

    def classify_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return probabilities of shape (images, classes), and a mask of the images that belong to no class."""
        if clusterer := self._model.clusterer:
            boundaries = np.cumsum(clusterer.model_.reference.fusion.widths)[:-1]
            return clusterer.predict_rows(np.split(features, boundaries, axis=1))[:2]
        recipe = self._model.config.settings.recipe
        assert recipe  # only a run from embeddings has none, and it has a clusterer
        directions = self._student.model.get_class_directions()
        probabilities = compute_class_probabilities(features, directions, recipe.classifier_temperature)
        return probabilities, np.zeros(len(features), bool)

    def build_rows(self, paths: Sequence[object], features: np.ndarray) -> list[dict[str, Any]]:
        """Return the rows of a `predictions.csv`."""
        probabilities, is_rejected = self.classify_features(features)
        names, clusterer = self._model.clusters.names, self._model.clusterer
        is_known = np.arange(len(names)) < len(self._model.config.known_classes)
        if clusterer:
            is_known = ClusteringResult.from_model(clusterer.model_).is_known
        clusters = np.where(is_rejected, -1, probabilities.argmax(axis=1))
        statuses = np.where(is_rejected, REJECTED, PREDICTED)
        return format_prediction_rows(
            paths, clusters, probabilities.max(axis=1) * ~is_rejected, statuses.tolist(), names, is_known
        )

    @cached_property
    def _embedders(self) -> list[ImageEmbedder[PretrainedEncoder]]:
        embedders = []
        for settings in self._model.config.settings.encoders:
            encoder = create_image_encoder(settings.name, settings.resize, self._device)
            _require_weights(encoder.weights.name, encoder.weights.digests, settings.weights)
            embedders.append(ImageEmbedder(encoder))
        return embedders

    def check_embeddings(self, embeddings: Embeddings) -> None:
        """Refuse embeddings that cannot be from the same model as those of the run."""
        config, clusterer, name = self._model.config, self._model.clusterer, embeddings.about.origin.model
        if config.settings.student or clusterer is None:
            raise InputError("this run was trained on images, not with --embeddings; give it images")
        if name and config.embedding_model and name != config.embedding_model:
            raise InputError(f"the embeddings are from {name}, and those of the run from {config.embedding_model}")
        if (width := embeddings.vectors.shape[1]) != clusterer.n_features_in_:
            raise InputError(f"the embeddings have width {width}, and those of the run {clusterer.n_features_in_}")

    @cached_property
    def _student(self) -> TrainedStudent:
        settings, checkpoint = self._model.config.settings, self._model.checkpoint
        if not (settings.student and settings.recipe and checkpoint):
            raise InputError("this run was made with --embeddings and has no image model; give it --embeddings")
        clip = Clip(self._student_name or settings.student, settings.resize, self._device)
        _require_weights(clip.encoder.weights.name, clip.encoder.weights.digests, settings.student_weights)
        return TrainedStudent(clip, checkpoint.weights, settings.recipe.get_settings(ModelSettings))


def _require_weights(name: str, digests: list[str], expected: list[str]) -> None:
    if digests != expected:
        raise InputError(f"{name} does not have the weights that the run was trained from")
