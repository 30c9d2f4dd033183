"""The pipeline's passes over the images: those that the student trains on, and afterwards the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conceptfilter.encoders import EmbeddedImages, ImageEmbedder
from conceptfilter.images import View
from conceptfilter.runtime import log
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.cluster.sampling import find_groups, sample_evenly, sample_labelled_rows
from gcd_trainer.job import Job
from gcd_trainer.labels import encode_labels
from gcd_trainer.settings import BankPlan, ModelSettings
from gcd_trainer.student.inference import TrainedStudent
from gcd_trainer.student.token_cache import open_token_cache
from gcd_trainer.student.views import require_readable

_MIN_ESTIMATED_IMAGES = 200  # fewer take less time than the estimate is worth


@dataclass(frozen=True)
class ImageFeatures:
    teacher: EmbeddedImages  # its `rows` index the images of the job
    others: list[np.ndarray]  # by each further encoder


def log_expected_time(job: Job, views: Sequence[View]) -> None:
    """If many images are left to embed, estimate their time from one batch of each model."""
    embedders: list[ImageEmbedder[Any]] = [job.teacher.images, *job.embedders]
    counts = [len(embedder.find_uncached_views(views)) // job.teacher.shard.world_size for embedder in embedders]
    if job.student is not job.teacher:
        embedders, counts = [*embedders, job.student.images], [*counts, counts[0]]
    if max(counts) >= _MIN_ESTIMATED_IMAGES:
        rates = (embedder.measure_rate() if count else 1 for embedder, count in zip(embedders, counts, strict=True))
        minutes = sum(count / rate for count, rate in zip(counts, rates, strict=True)) / 60
        log.info(f"Embedding the images will take about {max(minutes, 1):,.0f} min; the other steps, a few more.")


def choose_training_rows(job: Job, views: Sequence[View]) -> np.ndarray:
    """Return all rows of a small set, or else a sample. A further encoder makes that even over the classes."""
    rows, limit = np.arange(len(views)), job.training_image_limit
    if len(rows) <= limit:
        return rows
    labels, groups = encode_labels(job.images.labels)[1], np.zeros(len(rows), int)
    if job.embedders:
        embedded = job.embedders[0].embed_views(views)
        rows = np.array(embedded.rows)
        groups = job.teacher.shard.broadcast_from_rank_zero(lambda: find_groups([embedded.embeddings], labels[rows]))
    log.info(f"The student trains on a sample of about {limit:,} of the {len(views):,} images.")
    # Labelled and unlabelled rows are separate strata, so that neither is missed if it is rare.
    return np.union1d(rows[sample_evenly(2 * groups + (labels[rows] >= 0), limit)], sample_labelled_rows(labels))


def embed_training_images(job: Job, views: Sequence[View], rows: np.ndarray, plan: BankPlan | None) -> ImageFeatures:
    """If the student has the teacher's encoder, the same pass also fills the token cache."""
    views = [views[row] for row in rows]
    cache = (
        open_token_cache(job.student, job.towers.token_shape, plan, views, job.recipe.view_count)
        if job.student is job.teacher
        else None
    )
    embedded = job.teacher.images.embed_views(views, cache.embed_and_store if cache else None, companions=job.embedders)
    embedded = replace(embedded, rows=rows[embedded.rows].tolist())
    return ImageFeatures(embedded, _embed_readable_views(job.embedders, embedded.views))


def embed_remaining_images(
    job: Job, views: Sequence[View], trained: ImageFeatures, student_features: np.ndarray, checkpoint: Checkpoint
) -> tuple[ImageFeatures, np.ndarray]:
    """Extend the features of the training images to all readable images, without storing any tokens."""
    # One training image is embedded again, so that the list has a readable image.
    rows = np.delete(np.arange(len(views)), trained.teacher.rows[1:])
    width = student_features.shape[1]
    student = TrainedStudent(job.student, checkpoint.weights, job.recipe.get_settings(ModelSettings))
    embedded = student.embed_views([views[row] for row in rows.tolist()], job.student is job.teacher, job.embedders)
    frozen = (
        embedded.embeddings[:, width:]
        if job.student is job.teacher
        else _embed_readable_views([job.teacher.images], embedded.views)[0]
    )
    all_rows, order = np.unique([*trained.teacher.rows, *rows[embedded.rows]], return_index=True)
    all_views = [views[row] for row in all_rows]
    teacher = EmbeddedImages(
        np.vstack([trained.teacher.embeddings, frozen])[order], all_views, all_rows.tolist(), embedded.skipped
    )
    features = np.vstack([student_features, embedded.embeddings[:, :width]])[order]
    return ImageFeatures(teacher, _embed_readable_views(job.embedders, all_views)), features


def _embed_readable_views(embedders: Sequence[ImageEmbedder[Any]], views: Sequence[View]) -> list[np.ndarray]:
    sources = []
    for embedder in embedders:
        embedded = embedder.embed_views(views)
        require_readable(
            views, {view.digest: error for view in views if (error := embedded.skipped.get(str(view.source)))}
        )
        sources.append(embedded.embeddings)
        embedder.encoder.unload()
    return sources
