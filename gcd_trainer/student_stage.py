"""The student's stage of the pipeline: builds the trainer from a recipe, and adds reclustering and scoring to it."""

from collections.abc import Callable, Sequence

import numpy as np

from conceptfilter import ImageList
from conceptfilter.images import View
from conceptfilter.runtime import get_local_world_size, log
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.cluster.kmeans import compute_centroids, compute_class_probabilities
from gcd_trainer.cluster.model import ClusterModel
from gcd_trainer.cluster.reclustering import estimate_class_prior, recluster_features
from gcd_trainer.evaluation.features import embed_true_names, encode_features
from gcd_trainer.job import Job
from gcd_trainer.scoring import Scorer
from gcd_trainer.settings import BankPlan, LossSettings, ModelSettings, OptimiserSettings, ViewSettings
from gcd_trainer.student.batches import BatchSampler
from gcd_trainer.student.encoders import TrainableText, TrainableTowers
from gcd_trainer.student.inference import compute_logits, compute_unit_features
from gcd_trainer.student.loop import Trainer
from gcd_trainer.student.model import Student
from gcd_trainer.student.step import TrainingData, TrainingStep
from gcd_trainer.student.token_bank import TokenBank
from gcd_trainer.student.token_cache import open_token_cache, plan_token_bank
from gcd_trainer.student.views import OnlineAugmentedViews, ViewSource
from gcd_trainer.teacher import TeacherOutputs

_NEIGHBOUR_COUNT = 5


def plan_storage(job: Job) -> BankPlan | None:
    """Plan the token bank. Return None if views are augmented at every step."""
    token_shape, shard = job.towers.token_shape, job.student.shard
    if token_shape is None:
        log.warning(f"{job.settings.student} is not a class-token transformer, so each step runs its whole tower.")
    if token_shape is None or job.recipe.fresh_views:
        return None
    local_image_count = min(len(job.images), job.training_image_limit) * get_local_world_size() // shard.world_size
    return plan_token_bank(local_image_count, token_shape, job.recipe.get_settings(ViewSettings))


class StudentStage:
    """Trains a student on `views` of `images`, from the teacher's outputs and the `initial` clustering."""

    def __init__(
        self,
        job: Job,
        images: ImageList,
        views: Sequence[View],
        plan: BankPlan | None,
        teacher_outputs: TeacherOutputs,
        initial: ClusterModel,
    ) -> None:
        self._job, self._images, self._teacher_outputs, self._initial = job, images, teacher_outputs, initial
        recipe, seed, class_count = job.recipe, job.settings.seed, initial.class_count
        self.student = _create_student(job, teacher_outputs.concepts, class_count)
        online_views = OnlineAugmentedViews(job.student, views, job.towers.token_shape)
        cache = open_token_cache(job.student, job.towers.token_shape, plan, views, recipe.view_count)
        self._views: ViewSource = TokenBank(cache, views, recipe.view_count) if cache else online_views
        # Final predictions see every token, even if the bank stores fewer.
        self._full_views = self._views if self._views.token_count == online_views.token_count else online_views

        view_settings = recipe.get_settings(ViewSettings)
        optimiser_settings = recipe.get_settings(OptimiserSettings)
        sampler = BatchSampler(initial.labels, recipe.batch_size, self._views.token_count, view_settings, seed)
        class_prior = np.ones(class_count)
        neighbours = initial.reference.neighbours[:, :_NEIGHBOUR_COUNT]
        if recipe.unequal_classes:
            class_prior = estimate_class_prior(initial.clusters, class_count, sampler.strata)
        neighbours = np.where(neighbours >= 0, neighbours, np.arange(len(neighbours))[:, None])
        data = TrainingData(teacher_outputs.logits, initial.labels, class_prior, neighbours)
        step = TrainingStep(self.student, self._views, data, recipe.get_settings(LossSettings), optimiser_settings)
        self.trainer, self._scorer = Trainer(step, sampler), Scorer(images)

    def train(self, checkpoint: Checkpoint | None, save: Callable[[Checkpoint], None] | None) -> Checkpoint:
        """Train from `checkpoint`, or from the start, and return the final state."""
        if checkpoint:
            self.trainer.resume(checkpoint)
            log.info(f"Resuming after epoch {len(checkpoint.history)} of {self.trainer.epoch_count}.")
        else:
            self._initialise_from_data()
        self.trainer.fit(self._recluster_if_due, self._compute_scores, save)
        return self.trainer.create_checkpoint()

    def compute_final_features(self) -> np.ndarray:
        return self._compute_features(self._full_views)

    def classify_features(self, features: np.ndarray) -> np.ndarray:
        """Return the probabilities that the student's classifier gives to unit `features`."""
        directions = self.student.get_class_directions()
        return compute_class_probabilities(features, directions, self._job.recipe.classifier_temperature)

    def encode_analysis_features(self, features: np.ndarray) -> bytes:
        job, outputs, prompt = self._job, self._teacher_outputs, self._job.recipe.concept_prompt
        student_names = embed_true_names(job.student, self._images, prompt)
        settings = ModelSettings(train_pooling_head=job.recipe.train_pooling_head)
        untrained = Student(TrainableTowers(job.student.encoder, settings), student_names, 1, settings)
        teacher_names = embed_true_names(job.teacher, self._images, prompt)
        return encode_features(
            self._images,
            teacher_embeddings=outputs.image_embeddings,
            teacher_logits=outputs.logits,
            teacher_zero_shot=(outputs.image_embeddings @ teacher_names.T).argmax(axis=1),
            student_logits=compute_logits(self.student, self._full_views),
            student_features=features,
            student_zero_shot=compute_logits(untrained, self._full_views).argmax(axis=1),
        )

    def _initialise_from_data(self) -> None:
        recipe = self._job.recipe
        if recipe.centre_similarities or recipe.start_from_teacher:
            embeddings = self._views.map_unaugmented(self.student.embed_views)
            if recipe.centre_similarities:
                self.student.fit_concept_means(embeddings)
            if recipe.start_from_teacher:
                self._reset_classifier(compute_unit_features(self.student, embeddings), self._initial.clusters)
        self._reset_memory_bank(self._initial.clusters)

    def _recluster_if_due(self, epoch: int) -> None:
        if epoch in self._job.recipe.get_reclustering_epochs(self.trainer.epoch_count):
            features = self._compute_features(self._views)
            directions = self.student.get_class_directions()
            clusters = self._views.shard.broadcast_from_rank_zero(
                lambda: recluster_features(self._initial, features, directions)
            )
            self._reset_classifier(features, clusters)
            self._reset_memory_bank(clusters)

    def _compute_scores(self) -> dict[str, float]:
        """Score the student's classifier for the log. The scores do not affect training."""
        if not self._scorer.rows:
            return {}
        clusters = (self._compute_features(self._views) @ self.student.get_class_directions().T).argmax(axis=1)
        return {part: score for part, score in self._scorer.score_clusters(clusters).items() if score is not None}

    def _compute_features(self, views: ViewSource) -> np.ndarray:
        return compute_unit_features(self.student, views.map_unaugmented(self.student.embed_views))

    def _reset_classifier(self, features: np.ndarray, clusters: np.ndarray) -> None:
        directions = self.student.get_class_directions()
        self.student.set_class_directions(compute_centroids(features, clusters, len(directions), directions))

    def _reset_memory_bank(self, clusters: np.ndarray) -> None:
        if memory_bank := self.trainer.step.memory_bank:
            memory_bank.reset(clusters)


def _create_student(job: Job, concepts: list[str], class_count: int) -> Student:
    clip = job.student
    prompt = job.recipe.concept_prompt
    settings = job.recipe.get_settings(ModelSettings)
    text = (
        TrainableText(job.towers.network, clip.texts.get_token_ids(concepts, prompt)) if settings.train_text else None
    )
    return Student(job.towers, clip.embed_concepts(concepts, prompt), class_count, settings, job.settings.seed, text)
