"""The eight sets at five labels a known class, as stored embeddings."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy.optimize import linear_sum_assignment
from timing import data_argument

from conceptfilter import ImageList, list_images

NAMES = "groceries", "steel", "waste", "satellite", "signs", "cub50", "cars", "cifar100"


def add_dataset_options(command: Callable) -> Callable:
    """Give `command` the parameters of `load_datasets`."""
    set_option = click.option("--set", "names", multiple=True, default=NAMES, type=click.Choice(NAMES))
    embeddings_option = click.option(
        "--embeddings",
        "directory",
        type=click.Path(exists=True, path_type=Path),
        help="A directory of SET.MODEL.npy, in manifest order. A set without any there uses DATA's ViT-B/16.",
    )
    return data_argument(embeddings_option(set_option(command)))


class Dataset(NamedTuple):
    name: str
    sources: list[np.ndarray]
    truth: np.ndarray
    is_labelled: np.ndarray  # in the manifest

    @classmethod
    def from_images(cls, name: str, sources: list[np.ndarray], images: ImageList) -> Dataset:
        is_labelled = np.array([bool(label) for label in images.labels])
        return cls(name, sources, np.unique(images.truth, return_inverse=True)[1], is_labelled)

    def draw_labels(self, seed: int, label_count: int = 5) -> np.ndarray:
        """Label random rows of each known class: for seed 0 among those that the manifest labels."""
        rng, labels = np.random.default_rng(seed), np.full(len(self.truth), -1)
        for known_class in np.unique(self.truth[self.is_labelled]):
            rows = np.flatnonzero((self.truth == known_class) & (self.is_labelled | (seed > 0)))
            labels[rng.permutation(rows)[:label_count]] = known_class
        return labels


def load_datasets(data: Path, directory: Path | None, names: list[str]) -> Iterator[Dataset]:
    for name in names:
        files = sorted(directory.glob(f"{name}.*.npy")) if directory else []
        if files := files or list(data.glob(f"embeddings/{name}.b16.npy")):
            images = list_images(
                data / ("cub50/manifest.csv" if name == "cub50" else f"manifests/{name}.csv"), require_files=False
            )
            yield Dataset.from_images(name, [np.load(file).astype(np.float32) for file in files], images)


def match_clusters(clusters: np.ndarray, truth: np.ndarray, is_scored: np.ndarray) -> np.ndarray:
    """Return the class that one Hungarian match gives each row's cluster, or -1."""
    clusters = np.unique(clusters, return_inverse=True)[1]
    counts = np.zeros((clusters.max() + 1, truth.max() + 1))
    np.add.at(counts, (clusters[is_scored], truth[is_scored]), 1)
    classes = np.full(len(counts), -1)
    matched_clusters, matched_classes = linear_sum_assignment(counts, maximize=True)
    classes[matched_clusters] = matched_classes
    return classes[clusters]


def compute_accuracy(clusters: np.ndarray, truth: np.ndarray, labels: np.ndarray) -> float:
    """Return All, in per cent of the rows that `labels` leaves unlabelled."""
    return 100 * float(np.mean((match_clusters(clusters, truth, labels < 0) == truth)[labels < 0]))


def compute_calibration_error(confidence: np.ndarray, is_right: np.ndarray) -> float:
    """Return the expected calibration error, over ten bins of equal width."""
    bins = (10 * confidence).clip(max=9).astype(int)
    return float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(is_right))
