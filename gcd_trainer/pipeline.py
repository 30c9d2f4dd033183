"""The stages in order, in memory. A run directory is an optional output, which also lets training resume."""

__lazy_modules__ = [
    "conceptfilter.encoders",
    "gcd_trainer.cluster.naming",
    "gcd_trainer.embedding_stage",
    "gcd_trainer.job",
    "gcd_trainer.shortlist",
    "gcd_trainer.student_stage",
    "gcd_trainer.teacher",
]

import hashlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from conceptfilter import ImageList
from conceptfilter.encoders import EmbeddedImages
from conceptfilter.images import create_unaugmented_views
from conceptfilter.io import Origin, casefold_name, encode_selection
from conceptfilter.runtime import log
from gcd_trainer.cluster.model import ClusterModel
from gcd_trainer.cluster.naming import find_distinctive_concepts, name_new_clusters
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.cluster.space import compute_teacher_features
from gcd_trainer.discovery import CategoryDiscovery
from gcd_trainer.embedding_rows import MatchedEmbeddings
from gcd_trainer.embedding_stage import (
    choose_training_rows,
    embed_remaining_images,
    embed_training_images,
    log_expected_time,
)
from gcd_trainer.inputs import check_images
from gcd_trainer.job import Job
from gcd_trainer.labels import extend_classes
from gcd_trainer.run import documents
from gcd_trainer.run.directory import RunDirectory
from gcd_trainer.run.documents import Classifier, Clusters, Config, Settings
from gcd_trainer.run.outputs import Run, compute_image_digests, encode_checkpoint
from gcd_trainer.scoring import Scorer
from gcd_trainer.settings import ConceptSettings
from gcd_trainer.shortlist import shortlist_concepts
from gcd_trainer.student_stage import StudentStage, plan_storage
from gcd_trainer.teacher import TeacherOutputs, compute_teacher_outputs


def discover_from_images(job: Job, directory: RunDirectory | None = None) -> Run:
    """Embed, select concepts, cluster, train the student, and cluster again. Under torchrun, every rank calls this."""
    recipe, settings, shard = job.recipe, job.settings, job.teacher.shard
    on_rank_zero = shard.broadcast_from_rank_zero
    stored = on_rank_zero(lambda: directory.read_matching_config(settings) if directory else None)

    resumed = stored if directory and not directory.overwrite else None
    plan = on_rank_zero(lambda: resumed.bank if resumed else plan_storage(job))
    views = create_unaugmented_views(job.images.paths, shard)
    if not resumed or len(views) <= job.training_image_limit:  # else the student may have embedded the others
        log_expected_time(job, views)
    training_rows = choose_training_rows(job, views)
    frozen = embed_training_images(job, views, training_rows, plan)
    images = job.images.take(frozen.teacher.rows)
    check_images(images, settings.classes, shard)  # again, without the unreadable images

    teacher = _run_teacher(job, frozen.teacher, images)

    rows = [*frozen.teacher.rows, *np.delete(np.arange(len(views)), training_rows)]
    data_digest = _compute_data_digest((views[row].digest for row in rows), job.images.take(rows))
    classifier: Classifier = "clusterer" if recipe.regroupings else "student"
    config = Config(settings, data_digest, images.known_classes, teacher.concepts, classifier, plan, None)
    class_count = settings.classes or (stored.estimated_classes if stored and stored == config else None)
    initial = on_rank_zero(lambda: _fit_initial_model(teacher, frozen.others, images, class_count, settings.seed))
    config = replace(
        config,
        estimated_classes=None if settings.classes else initial.class_count,
        has_frozen_source=job.student is job.teacher and classifier == "clusterer",
    )

    checkpoint, save = None, None
    if directory:
        config = on_rank_zero(lambda: directory.initialise_or_resume(config, job.selects_concepts))
        checkpoint = on_rank_zero(directory.read_checkpoint)
        save = None if shard.rank else lambda state: directory.write_files(encode_checkpoint(state))
    stage = StudentStage(job, images, frozen.teacher.views, config.bank, teacher, initial)
    checkpoint = stage.train(checkpoint, save)
    features, files = stage.compute_final_features(), _encode_selection(job, teacher)
    if job.saves_features:
        files[documents.FEATURES] = stage.encode_analysis_features(features)

    if is_sampled := len(training_rows) < len(views):
        frozen, features = embed_remaining_images(job, views, frozen, features, checkpoint)
        images = job.images.take(frozen.teacher.rows)
        teacher = replace(teacher, image_embeddings=frozen.teacher.embeddings)
    student_predicts = config.classifier == "student"
    probabilities = None if is_sampled and not student_predicts else stage.classify_features(features)
    sources = [features, *[frozen.teacher.embeddings] * config.has_frozen_source, *frozen.others]
    clusterer = on_rank_zero(lambda: _fit_final_clusterer(sources, images, probabilities, settings))
    result = ClusteringResult.from_model(clusterer.model_, probabilities if student_predicts else None)

    clusters = _name_clusters(result, None if is_sampled else initial, images, teacher)
    clusterer.set_model(clusterer.model_, clusters.names)
    digests = [view.digest for view in frozen.teacher.views]
    scores = Scorer(images).compute_metrics(result)
    embeddings, skipped = np.hstack(sources), frozen.teacher.skipped
    return Run(config, images, skipped, digests, embeddings, clusterer, result, clusters, scores, checkpoint, files)


def discover_from_embeddings(matched: MatchedEmbeddings, settings: Settings, embedding_model: str | None) -> Run:
    """Cluster the user's own embeddings. No model is loaded."""
    images, vectors = matched.images, matched.vectors
    clusterer = _fit_clusterer([vectors], images, settings.classes, settings.seed)
    model = clusterer.model_
    result = ClusteringResult.from_model(model)
    config = Config(
        settings,
        _compute_data_digest((hashlib.sha256(row.tobytes()).hexdigest() for row in vectors), images),
        images.known_classes,
        concepts=[],
        classifier="clusterer",
        bank=None,
        estimated_classes=None if settings.classes else model.class_count,
        embedding_model=embedding_model,
    )
    clusters = _name_clusters(result, None, images, None)
    scores = Scorer(images).compute_metrics(result)
    clusterer.set_model(model, clusters.names)
    return Run(
        config, images, matched.skipped, compute_image_digests(images), vectors, clusterer, result, clusters, scores
    )


def _run_teacher(job: Job, embedded: EmbeddedImages, images: ImageList) -> TeacherOutputs:
    concepts, settings = job.concepts, job.recipe.get_settings(ConceptSettings)
    if job.shortlist_model:
        concepts = shortlist_concepts(job.shortlist_model, embedded.views, concepts, settings.prompt)
    outputs = compute_teacher_outputs(
        job.teacher, embedded.embeddings, concepts, images, settings, job.selects_concepts
    )
    if job.student is not job.teacher:
        job.teacher.encoder.unload()  # frees its memory for the token bank
    return outputs


def _fit_initial_model(
    teacher: TeacherOutputs, other_sources: list[np.ndarray], images: ImageList, class_count: int | None, seed: int
) -> ClusterModel:
    """Count without the concepts: where they do not name the new classes, they join them to known ones."""
    frozen_sources = [teacher.image_embeddings, *other_sources]
    class_count = class_count or _fit_clusterer(frozen_sources, images, None, seed).model_.class_count
    sources = [compute_teacher_features(teacher.image_embeddings, teacher.logits), *other_sources]
    return _fit_clusterer(sources, images, class_count, seed).model_


def _fit_final_clusterer(
    sources: list[np.ndarray], images: ImageList, probabilities: np.ndarray | None, settings: Settings
) -> CategoryDiscovery:
    """Continue from the student's `probabilities`, or else build a new partition: a sample may miss rare classes."""
    if probabilities is None:
        return _fit_clusterer(sources, images, settings.classes, settings.seed)
    clusterer = CategoryDiscovery(probabilities.shape[1], settings.seed)
    return clusterer.fit(sources, images.labels, initial_clusters=probabilities.argmax(axis=1))


def _fit_clusterer(
    sources: list[np.ndarray], images: ImageList, class_count: int | None, seed: int
) -> CategoryDiscovery:
    clusterer = CategoryDiscovery(class_count or "auto", seed).fit(sources, images.labels)
    if class_count is None:
        log.info(
            f"Estimated {len(clusterer.classes_)} classes, {len(images.known_classes)} of them known. "
            "--classes N sets another number."
        )
    return clusterer


def _name_clusters(
    result: ClusteringResult, initial: ClusterModel | None, images: ImageList, teacher: TeacherOutputs | None
) -> Clusters:
    """A new cluster gets a word of the teacher's vocabulary if that names the known classes well, or else a number."""
    known, members = images.known_classes, result.members
    guesses = name_new_clusters(members, known, teacher.image_embeddings, teacher.vocabulary) if teacher else {}
    names = extend_classes(known, len(members), as_text=True)
    runners_up = [list[str]() for _ in members]
    nearest = result.find_nearest_clusters(result.is_known)
    known_names = set(map(casefold_name, known))
    for cluster, (words, is_reliable) in guesses.items():
        neighbour = nearest[cluster]
        numbered = f"new {cluster - len(known) + 1}" + ("" if neighbour is None else f", near {known[neighbour]}")
        names[cluster] = (
            words[0] if is_reliable else names[cluster] if casefold_name(numbered) in known_names else numbered
        )
        runners_up[cluster] = words[1:] if is_reliable else words
    return Clusters(
        names=names,
        runners_up=runners_up,
        distinctive=find_distinctive_concepts(
            members, teacher.image_embeddings, teacher.concept_embeddings, teacher.concepts
        )
        if teacher
        else [[] for _ in members],
        assignments=result.clusters.tolist(),
        suspects=result.find_suspected_label_errors(initial or result.model),
    )


def _encode_selection(job: Job, teacher: TeacherOutputs) -> dict[str, bytes]:
    if teacher.selector is None:
        return {}
    origin = Origin(
        job.settings.teacher, job.recipe.prompt, job.settings.resize, job.images.source, job.images.encoding
    )
    return dict(zip(documents.SELECTION_FILES, encode_selection(teacher.selector, origin), strict=True))


def _compute_data_digest(image_digests: Iterable[str], images: ImageList) -> str:
    return hashlib.sha256(repr(list(zip(image_digests, images.labels, strict=True))).encode()).hexdigest()
