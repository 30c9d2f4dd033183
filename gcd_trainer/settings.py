"""The settings that each stage reads. `Recipe` joins them. The defaults are those of the `reference` recipe."""

import math
from dataclasses import dataclass, field
from typing import Literal

from conceptfilter import defaults

CLUSTERER_FILE_NAME = "clusterer.npz"  # in a run directory, which `CategoryDiscovery.load` also takes


@dataclass(frozen=True, kw_only=True)
class ConceptSettings:
    prompt: str = "a photo of a {} ."
    training_prompt: str | None = None  # if it differs from the prompt for selection
    add_known_names: bool = True
    select_on: Literal["all", "labelled", "none"] = "all"  # "none" trains on the whole dictionary
    beta_e: float = defaults.BETA_E
    beta_c: float = defaults.BETA_C

    @property
    def concept_prompt(self) -> str:
        return self.training_prompt or self.prompt


@dataclass(frozen=True, kw_only=True)
class ViewSettings:
    fresh_views: bool = False  # augment at each step, without a token bank
    augmented_views: int = 3
    train_on_plain_view: bool = False
    tokens_per_step: int | None = None  # a random subset of each view's tokens; None for all
    stored_tokens: int | None = None  # where these two are None, they are chosen to fit the disk
    stored_bits: Literal[8, 16] | None = None

    @property
    def view_count(self) -> int:
        return 1 + self.augmented_views


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    head_input: Literal["concepts", "image"] = "concepts"
    train_text: bool = False
    # In place of the last block, if the tower has one, as SigLIP's does. A run records and compares the outcome.
    train_pooling_head: bool = field(default=False, compare=False)
    centre_similarities: bool = False  # for each image, then for each concept, before W
    feature_width: int = 768
    projector_width: int = 2048
    projection_width: int = 256


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    distillation: Literal["both", "forward", "reverse", "none"] = "both"
    divergence: Literal["kl", "cross-entropy"] = "kl"
    supervised_weight: float = 0.35
    entropy_weight: float = 1.0
    neighbour_weight: float = 0.0  # of the agreement with the predictions for the teacher's nearest neighbours
    classifier_temperature: float = 0.1
    supervised_temperature: float = 0.07
    unsupervised_temperature: float = 1.0
    first_target_temperature: float = 0.07
    last_target_temperature: float = 0.04
    target_warmup_epochs: int = 30

    def get_target_temperature(self, epoch: int) -> float:
        progress = min(epoch / max(self.target_warmup_epochs - 1, 1), 1)
        return self.first_target_temperature + progress * (self.last_target_temperature - self.first_target_temperature)


@dataclass(frozen=True, kw_only=True)
class OptimiserSettings:
    epochs: int = 200
    min_steps: int = 0  # a small set gets more epochs, until it has this many steps
    batch_size: int = 128
    head_rate: float = 0.1
    block_rate: float = 0.005
    block_gradient_limit: float | None = None  # on the norm: the first distillation gradients can damage the block
    final_rate_factor: float = 1e-3
    momentum: float = 0.9
    weight_decay: float = 5e-5
    cuda_graph: bool = False  # replay each step on the token bank as one CUDA graph

    def count_steps_per_epoch(self, image_count: int) -> int:
        return max(image_count // self.batch_size, 1)

    def count_epochs(self, image_count: int) -> int:
        return max(self.epochs, math.ceil(self.min_steps / self.count_steps_per_epoch(image_count)))

    def get_rate_factor(self, epoch: int, epoch_count: int) -> float:
        return self.final_rate_factor + (1 - self.final_rate_factor) * (1 + math.cos(math.pi * epoch / epoch_count)) / 2


@dataclass(frozen=True)
class BankPlan:
    """How the token bank stores a view: the number of tokens, and the bits of each value."""

    tokens: int
    bits: int

    @property
    def cache_key(self) -> str:
        """Changing the text invalidates users' caches."""
        return f"BankPlan(tokens={self.tokens}, bits={self.bits})"

    def count_view_bytes(self, width: int) -> int:
        return (1 + self.tokens) * width * self.bits // 8
