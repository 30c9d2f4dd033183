"""The student from its last block on: from a view to similarities z (eq. 4), features u and the two heads."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conceptfilter import defaults
from conceptfilter.encoders import get_pooled_output
from gcd_trainer.settings import ModelSettings
from gcd_trainer.student.encoders import TrainableText, TrainableTowers
from gcd_trainer.student.losses import Outputs


class Student(nn.Module):
    """Wide layers multiply in `towers.dtype`, the rest in float32. The attribute names are checkpoint keys."""

    concepts: Tensor
    concept_means: Tensor

    def __init__(
        self,
        towers: TrainableTowers,
        concept_embeddings: np.ndarray,
        class_count: int,
        settings: ModelSettings,
        seed: int = 0,
        text: TrainableText | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.text, self.settings, self._dtype = towers.image_tower, text, settings, towers.dtype
        self.register_buffer("concepts", torch.tensor(concept_embeddings))
        self.register_buffer("concept_means", torch.zeros(len(concept_embeddings)))
        uses_concepts = settings.head_input == "concepts"
        width = settings.feature_width if uses_concepts else concept_embeddings.shape[1]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.mixer = nn.Linear(len(concept_embeddings), width) if uses_concepts else nn.Identity()  # W
            self.classifier = nn.Linear(width, class_count, bias=False)
            self.projector = nn.Sequential(
                _create_projector_layer(width, settings.projector_width),
                nn.GELU(),
                _create_projector_layer(settings.projector_width, settings.projector_width),
                nn.GELU(),
                _create_projector_layer(settings.projector_width, settings.projection_width),
            )
        self.to(towers.device)

    def forward(self, views: Tensor) -> Outputs:
        with self._create_autocast_context():
            concepts = self.text(views.device) if self.text else self.concepts
        embeddings = self.embed_views(views)
        similarities = self.compute_similarities(embeddings, concepts)
        features = self.compute_features(embeddings, similarities)
        with self._create_autocast_context():
            projections = self.projector(features)
        class_cosines = F.normalize(features, dim=1) @ F.normalize(self.classifier.weight, dim=1).T
        return Outputs(similarities, class_cosines, F.normalize(projections.float(), dim=1))

    def embed_views(self, views: Tensor) -> Tensor:
        with self._create_autocast_context():
            return get_pooled_output(self.encoder(views)).float()

    def compute_similarities(self, embeddings: Tensor, concepts: Tensor) -> Tensor:
        return F.normalize(embeddings, dim=1) @ concepts.T / defaults.TEMPERATURE

    def compute_features(self, embeddings: Tensor, similarities: Tensor) -> Tensor:
        if self.settings.head_input == "image":
            return embeddings
        # Raw z is mostly an offset that all images share, which would give every u the same direction.
        if self.settings.centre_similarities:
            return self.mixer(similarities - similarities.mean(dim=1, keepdim=True) - self.concept_means)
        return self.mixer(similarities)

    @torch.no_grad()
    def compute_unit_features(self, embeddings: Tensor) -> Tensor:
        features = self.compute_features(embeddings, self.compute_similarities(embeddings, self.concepts))
        return F.normalize(features, dim=1)

    def fit_concept_means(self, embeddings: Tensor) -> None:
        means = self.concepts @ F.normalize(embeddings, dim=1).mean(dim=0) / defaults.TEMPERATURE
        self.concept_means = means - means.mean()

    def get_class_directions(self) -> np.ndarray:
        return F.normalize(self.classifier.weight.detach(), dim=1).cpu().numpy()

    @torch.no_grad()
    def set_class_directions(self, directions: np.ndarray) -> None:
        """Keep the norm of each row of the classifier, which determines its effective learning rate."""
        weight = self.classifier.weight
        weight.copy_(torch.from_numpy(directions).to(weight) * weight.norm(dim=1, keepdim=True))

    @torch.no_grad()
    def refresh_concepts(self) -> None:
        """Update the stored concept embeddings, which prediction uses, from a trained text tower."""
        if self.text:
            with self._create_autocast_context():
                self.concepts = self.text(self.concepts.device)

    def get_parameter_groups(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Return the trainable parameters of the towers, and those of the heads."""
        towers = [*self.encoder.parameters(), *(self.text.parameters() if self.text else ())]
        heads = [*self.mixer.parameters(), *self.classifier.parameters(), *self.projector.parameters()]
        return [parameter for parameter in towers if parameter.requires_grad], heads

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return the tensors that the pretrained model does not have."""
        trained = {name: parameter.detach() for name, parameter in self.named_parameters() if parameter.requires_grad}
        return trained | {"concepts": self.concepts, "concept_means": self.concept_means}

    def load_trained_state(self, weights: dict[str, np.ndarray]) -> None:
        self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, strict=False)

    def _create_autocast_context(self) -> torch.autocast:
        enabled = self._dtype == torch.bfloat16  # without the cache, which a CUDA graph cannot capture
        return torch.autocast(self.concepts.device.type, torch.bfloat16, enabled, cache_enabled=False)


def _create_projector_layer(input_width: int, output_width: int) -> nn.Linear:
    layer = nn.Linear(input_width, output_width)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer
