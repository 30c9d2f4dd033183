"""The six benchmarks, and what the published recipes change for each."""

__lazy_modules__ = ["conceptfilter", "gcd_trainer.evaluation.layouts", "gcd_trainer.evaluation.splits"]

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import gcd_trainer.evaluation.layouts as layouts
from conceptfilter import ImageList, InputError
from gcd_trainer.evaluation import known_classes
from gcd_trainer.evaluation.splits import hide_labels
from gcd_trainer.recipes import RECIPES, Recipe


@dataclass(frozen=True)
class Benchmark:
    reader: str  # the name of a function in `layouts`, which --help must not import
    known: Sequence[int]
    n_classes: int
    entropy_weight: float = 1.0
    training_prompt: str | None = None

    def load(self, root: str | os.PathLike[str]) -> ImageList:
        """Read the training set under `root`, and hide the labels that the standard split hides."""
        directory = Path(root).resolve()
        data = getattr(layouts, self.reader)(directory)
        if missing := next((path for path in data.paths if not path.is_file()), None):
            raise InputError(f"the data set lacks {missing}")
        names = [data.class_names[index] for index in data.classes]
        return hide_labels(ImageList([*data.paths], names, names), {data.class_names[index] for index in self.known})

    def get_recipe(self, name: str) -> Recipe:
        """The published recipes are tuned to each set; `default` is the same for all data."""
        if name == "default":
            return RECIPES[name]
        return replace(RECIPES[name], entropy_weight=self.entropy_weight, training_prompt=self.training_prompt)


BENCHMARKS = {
    "cub": Benchmark("read_cub", known_classes.CUB, 200, 2.0, "a photo of a {}, a type of bird."),
    "cars": Benchmark("read_cars", known_classes.CARS, 196, 2.0),
    "aircraft": Benchmark("read_aircraft", known_classes.AIRCRAFT, 100, 1.0, "a photo of a {}, a type of aircraft."),
    "cifar10": Benchmark("read_cifar10", range(5), 10),
    "cifar100": Benchmark("read_cifar100", range(80), 100, 4.0),
    "imagenet100": Benchmark("read_imagenet100", range(50), 100),
}
