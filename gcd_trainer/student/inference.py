"""The student's outputs for unaugmented images, as arrays."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from conceptfilter.clip import Clip
from conceptfilter.encoders import EmbeddedImages, ImageEmbedder
from conceptfilter.images import View
from gcd_trainer.settings import ModelSettings
from gcd_trainer.student.encoders import TrainableTowers
from gcd_trainer.student.loop import require_finite
from gcd_trainer.student.model import Student
from gcd_trainer.student.views import ViewSource, compute_student_input


def compute_unit_features(student: Student, embeddings: torch.Tensor) -> np.ndarray:
    features = torch.cat([student.compute_unit_features(part).cpu() for part in embeddings.split(1024)]).numpy()
    require_finite("a feature", features)
    return features


def compute_logits(student: Student, views: ViewSource) -> np.ndarray:
    return student.compute_similarities(views.map_unaugmented(student.embed_views), student.concepts).cpu().numpy()


class TrainedStudent:
    """A student restored from the `weights` of a checkpoint."""

    def __init__(self, clip: Clip, weights: dict[str, np.ndarray], settings: ModelSettings) -> None:
        towers = TrainableTowers(clip.encoder, settings)
        self.model = Student(towers, weights["concepts"], len(weights["classifier.weight"]), settings)
        self.model.load_trained_state(weights)
        self._clip, self._takes_tokens = clip, towers.token_shape is not None
        digest = hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights)))
        self._key_suffix = f" features {digest.hexdigest()} {settings}"

    def embed_views(
        self, views: Sequence[View], adds_frozen: bool, companions: Sequence[ImageEmbedder[Any]] = ()
    ) -> EmbeddedImages:
        """Return the unit features of the readable images, followed by the untrained embeddings if `adds_frozen`.

        They are cached, so an interrupted job resumes.
        """
        encoder = self._clip.encoder

        @torch.no_grad()
        def encode(_: object, pixels: torch.Tensor) -> torch.Tensor:
            inputs = compute_student_input(self._clip, pixels, self._takes_tokens)
            parts = [self.model.compute_unit_features(self.model.embed_views(inputs))]
            if adds_frozen:
                encode_frozen = encoder.encode_last_block if self._takes_tokens else encoder.encode_pixels
                parts.append(encode_frozen(inputs.to(encoder.dtype)))
            return torch.cat(parts, dim=1)

        return self._clip.images.embed_views(views, encode, f"{self._key_suffix} {adds_frozen}", companions)
