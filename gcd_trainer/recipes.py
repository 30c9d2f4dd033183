"""Every choice in training, as one flat configuration."""

__lazy_modules__ = ["msgspec"]

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import msgspec

from conceptfilter import InputError, defaults
from gcd_trainer.presets import PRESETS, PresetName
from gcd_trainer.settings import ConceptSettings, LossSettings, ModelSettings, OptimiserSettings, ViewSettings

_MAY_BE_ZERO = {"augmented_views", "min_steps", "momentum", "regroupings", "weight_decay", "target_warmup_epochs"}
_FRACTIONS = {"beta_e", "beta_c", "supervised_weight", "momentum"}


@dataclass(frozen=True, kw_only=True)
class Recipe(OptimiserSettings, LossSettings, ModelSettings, ViewSettings, ConceptSettings):
    """The fields of every stage, and those that connect the stages. The defaults are `reference`, the authors' code."""

    # A run records the outcomes of these three, and compares those.
    preset: PresetName = field(default="paper", compare=False)  # the models, unless they are named
    shortlist_concepts: bool = field(default=False, compare=False)  # by a fast model, for a slow text tower
    max_training_images: int | None = field(default=None, compare=False)  # the student of a larger set sees a sample
    pad_wide_photos: bool = False  # if most images are wide and no resize mode is given
    start_from_teacher: bool = False  # initialise the classifier from the initial clusters, not at random
    unequal_classes: bool = False  # the mean-entropy term targets the sizes of the initial clusters, not equal ones
    regroupings: int = 0  # reclusterings of the student's features in training; if positive, one more ends the run

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value).__name__ == "bool":  # numpy's too
                object.__setattr__(self, name, bool(value))
            if isinstance(value, bool) or not isinstance(value, Real):
                continue
            # JSON has no encoding for numpy's scalars.
            object.__setattr__(self, name, number := int(value) if isinstance(value, Integral) else float(value))
            may_be_zero = name.endswith(("weight", "rate", "factor")) or name in _MAY_BE_ZERO
            maximum = 1 if name in _FRACTIONS else math.inf
            if not (0 <= number <= maximum and math.isfinite(number)) or (number == 0 and not may_be_zero):
                interval = f"{'[' if may_be_zero else '('}0, {'1]' if name in _FRACTIONS else 'inf)'}"
                raise InputError(f"{name} must be in {interval}, got {number}")
        if self.preset not in PRESETS:
            raise InputError(f"preset must be one of {', '.join(PRESETS)}, got {self.preset!r}")
        if self.batch_size % 2:
            raise InputError(f"batch_size must be even, as half of a batch is labelled; got {self.batch_size}")
        if not (self.augmented_views or self.train_on_plain_view or self.fresh_views):
            raise InputError("augmented_views=0 requires train_on_plain_view=true or fresh_views=true")

    def get_settings[Settings](self, settings_type: type[Settings]) -> Settings:
        """Return only the fields of one stage, such as `LossSettings`."""
        dataclass_type: Any = settings_type
        return settings_type(**{item.name: getattr(self, item.name) for item in fields(dataclass_type)})

    def shorten_training(self, fraction: float) -> Recipe:
        return replace(self, epochs=math.ceil(fraction * self.epochs), min_steps=math.ceil(fraction * self.min_steps))

    def get_reclustering_epochs(self, epoch_count: int) -> set[int]:
        """Return the evenly spaced epochs that begin with a reclustering."""
        part_count = min(self.regroupings + 1, epoch_count)
        return {round(epoch_count * part / part_count) for part in range(1, part_count)}


RECIPES = {
    "default": Recipe(
        prompt=defaults.PROMPT,
        preset="default",
        shortlist_concepts=True,
        max_training_images=10_000,
        train_pooling_head=True,
        pad_wide_photos=True,
        augmented_views=0,
        train_on_plain_view=True,
        tokens_per_step=64,
        centre_similarities=True,
        start_from_teacher=True,
        projector_width=512,
        entropy_weight=3.0,
        unequal_classes=True,
        neighbour_weight=2.0,
        epochs=15,
        min_steps=300,
        regroupings=2,
        block_gradient_limit=2.0,
    ),
    "reference": Recipe(),
    "paper": Recipe(
        add_known_names=False, divergence="cross-entropy", supervised_temperature=0.1, unsupervised_temperature=0.1
    ),
}


def resolve_recipe(recipe: str | Recipe, epochs: int | None, prompt: str | None) -> Recipe:
    """Look up a recipe and apply the overrides. An explicit `epochs` disables `min_steps`."""
    if not isinstance(recipe, Recipe):
        if recipe not in list(RECIPES):
            raise InputError(f"recipe must be one of {', '.join(RECIPES)}, or a Recipe; got {recipe!r}")
        recipe = RECIPES[recipe]
    if epochs is not None:
        recipe = replace(recipe, epochs=epochs, min_steps=0)
    return _convert_recipe(vars(recipe) | {"prompt": prompt or recipe.prompt}, "recipe")


def apply_assignments(recipe: Recipe, assignments: Iterable[str]) -> Recipe:
    """Apply changes written as `name=value`, where `null` stands for None."""
    values = vars(recipe).copy()
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        name = name.replace("-", "_")
        if not equals or name not in values:
            raise InputError(f"cannot set {assignment!r}; write NAME=VALUE, with a NAME among {', '.join(values)}")
        if name in ("epochs", "prompt", "preset"):
            raise InputError(f"give {name} with its own option, --{name}")
        values[name] = None if value == "null" else value
    return _convert_recipe(values, "--set")


def _convert_recipe(values: dict[str, Any], source: str) -> Recipe:
    """Validate the types and literals: a misspelt one would train another method, and store an unreadable run."""
    try:
        return msgspec.convert(values, Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"invalid {source} value: {error}") from error
