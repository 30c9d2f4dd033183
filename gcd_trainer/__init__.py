"""Discover the known and new classes in a partly labelled set of images. Needs the extra `train`."""

# Lazy, so that `--help` starts without scikit-learn, and clustering without torch.
__lazy_modules__ = [
    "gcd_trainer.api",
    "gcd_trainer.discovery",
    "gcd_trainer.estimator",
    "gcd_trainer.evaluation.analysis",
    "gcd_trainer.evaluation.benchmarks",
    "gcd_trainer.scoring",
    "gcd_trainer.evaluation.splits",
    "gcd_trainer.learner",
    "gcd_trainer.run.export",
    "gcd_trainer.run.summary",
]

from gcd_trainer.api import predict, train
from gcd_trainer.discovery import CategoryDiscovery
from gcd_trainer.estimator import SpectralGCD
from gcd_trainer.evaluation.analysis import analyse
from gcd_trainer.evaluation.benchmarks import BENCHMARKS
from gcd_trainer.evaluation.splits import split_classes
from gcd_trainer.learner import ActiveLearner
from gcd_trainer.recipes import RECIPES, Recipe
from gcd_trainer.run.export import export_clusters
from gcd_trainer.run.summary import RunSummary
from gcd_trainer.scoring import cluster_accuracy

__all__ = [
    "BENCHMARKS",
    "RECIPES",
    "ActiveLearner",
    "CategoryDiscovery",
    "Recipe",
    "RunSummary",
    "SpectralGCD",
    "analyse",
    "cluster_accuracy",
    "export_clusters",
    "predict",
    "split_classes",
    "train",
]
