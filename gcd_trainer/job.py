"""The images, models and settings of one run."""

from dataclasses import dataclass
from pathlib import Path

from conceptfilter import ImageList
from conceptfilter.clip import Clip
from conceptfilter.encoders import ImageEmbedder, PretrainedEncoder
from gcd_trainer.recipes import Recipe
from gcd_trainer.run.documents import Settings
from gcd_trainer.student.encoders import TrainableTowers

_MIN_IMAGES_PER_CLASS = 10


@dataclass(frozen=True)
class Job:
    images: ImageList
    concepts: list[str]
    selects_concepts: bool
    teacher: Clip
    student: Clip  # the same object as `teacher` if both have the same image encoder
    embedders: list[ImageEmbedder[PretrainedEncoder]]  # of the further encoders
    shortlist_model: Clip | None
    towers: TrainableTowers
    recipe: Recipe
    settings: Settings
    saves_features: bool
    input_paths: list[Path]

    @property
    def training_image_limit(self) -> int:
        """The analyses need every image's tokens, and each class needs some images."""
        limit = None if self.saves_features else self.recipe.max_training_images
        return max(limit or len(self.images), _MIN_IMAGES_PER_CLASS * (self.settings.classes or 0))
