"""Any number of embeddings in long-tailed classes, each of which blends two real classes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from few_labels import load_datasets
from scipy.optimize import brentq

WIDTH = 768


class LongTail(NamedTuple):
    embeddings: np.ndarray  # memory-mapped
    truth: np.ndarray  # class 0 is the largest
    labels: np.ndarray  # five for every second class


def compute_class_sizes(row_count: int, class_count: int, min_size: int) -> np.ndarray:
    """Follow a power law that ends at `min_size`."""
    ratios = class_count / np.arange(1, class_count + 1)
    exponent = brentq(lambda exponent: np.sum(min_size * ratios**exponent) - row_count, -1, 5)
    sizes = (min_size * ratios**exponent + 1e-6).astype(int)
    sizes[0] += row_count - sizes.sum()
    return sizes


def create_long_tail(data: Path, path: Path, row_count: int, class_count: int, min_size: int) -> LongTail:
    """Write the embeddings to `path`, unless it exists. Two classes share at most one of their real classes."""
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.repeat(np.arange(class_count), compute_class_sizes(row_count, class_count, min_size)))
    labels = np.full(row_count, -1)
    for known_class in range(0, class_count, 2):
        labels[np.flatnonzero(truth == known_class)[:5]] = known_class
    if not path.exists():
        _write_blends(data, path, truth, rng)
    return LongTail(np.load(path, mmap_mode="r"), truth, labels)


def _write_blends(data: Path, path: Path, truth: np.ndarray, rng: np.random.Generator) -> None:
    """A row is the sum of two Gaussian draws, each with the mean and covariance of a real class."""
    datasets = list(load_datasets(data, None, ["cub50", "cars", "cifar100"]))
    classes = [rows.sources[0][rows.truth == index] for rows in datasets for index in range(rows.truth.max() + 1)]
    pairs = rng.choice(len(classes) ** 2, truth.max() + 1, replace=False)
    rotations = np.linalg.qr(rng.standard_normal((2, WIDTH, classes[0].shape[1]), np.float32))[0]

    output = np.lib.format.open_memmap(path, "w+", np.float32, (len(truth), WIDTH))
    for index, pair in enumerate(pairs):
        rows = np.flatnonzero(truth == index)
        for real_class, rotation in zip(divmod(pair, len(classes)), rotations, strict=True):
            images = classes[real_class] @ rotation.T
            weights = rng.standard_normal((len(rows), len(images)), np.float32) / len(images) ** 0.5
            output[rows] += images.mean(axis=0) + weights @ (images - images.mean(axis=0))
    output.flush()
