"""`CategoryDiscovery` on real embeddings, rearranged into a dominant class and into bursts."""

from pathlib import Path

import click
import numpy as np
from few_labels import Dataset, add_dataset_options, compute_accuracy, load_datasets
from timing import print_row

from gcd_trainer import CategoryDiscovery

DOMINANT_FRACTION, OTHER_CLASS_COUNT, CASE_COUNT = 0.8, 2, 6
FRAME_COUNT, FRAME_NOISE = 3, 0.25  # the noise is relative to the differences between nearest neighbours


def measure_largest_cluster_fraction(dataset: Dataset, dominant_class: int) -> float:
    """Return the largest fraction of a dominant class that one cluster holds."""
    rng, members = np.random.default_rng(dominant_class), np.flatnonzero(dataset.truth == dominant_class)
    other_size = max(round(len(members) * (1 / DOMINANT_FRACTION - 1) / OTHER_CLASS_COUNT), 1)
    others = rng.permutation(np.setdiff1d(dataset.truth, dominant_class))[:OTHER_CLASS_COUNT]
    rows = np.concatenate([members, *(np.flatnonzero(dataset.truth == other)[:other_size] for other in others)])
    labels = np.unique(np.append(dataset.draw_labels(0)[rows], -1), return_inverse=True)[1][:-1] - 1
    clusters = CategoryDiscovery().fit_predict([source[rows] for source in dataset.sources], labels)
    return np.bincount(clusters[: len(members)]).max() / len(members)


def create_frames(source: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Repeat each row, perturbed in the directions in which similar photos differ."""
    cosines = source @ source.T
    np.fill_diagonal(cosines, -1)
    differences = source - source[cosines.argmax(axis=1)]
    weights = rng.standard_normal((FRAME_COUNT * len(source), len(source)), np.float32) / len(source) ** 0.5
    return source.repeat(FRAME_COUNT, axis=0) + FRAME_NOISE * weights @ differences


def score_bursts(dataset: Dataset, seed: int) -> list[float]:
    """Return All on the originals, on bursts whose frames are all labelled, and on bursts with one labelled frame."""
    labels, rng = dataset.draw_labels(seed), np.random.default_rng(seed)
    scores = [compute_accuracy(CategoryDiscovery().fit_predict(dataset.sources, labels), dataset.truth, labels)]
    frames, labels = [create_frames(source, rng) for source in dataset.sources], labels.repeat(FRAME_COUNT)
    for given in (labels, np.where(np.arange(len(labels)) % FRAME_COUNT, -1, labels)):
        clusters = CategoryDiscovery().fit_predict(frames, given)
        scores.append(compute_accuracy(clusters, dataset.truth.repeat(FRAME_COUNT), labels))
    return scores


@click.command()
@add_dataset_options
@click.option("--seeds", "seed_count", default=3)
def main(data: Path, directory: Path | None, names: list[str], seed_count: int) -> None:
    print_row("set", "dominant classes 90% whole", "All", "as bursts", "with one labelled frame")
    for dataset in load_datasets(data, directory, names):
        largest_classes = np.argsort(-np.bincount(dataset.truth), kind="stable")[:CASE_COUNT]
        whole_count = sum(measure_largest_cluster_fraction(dataset, index) >= 0.9 for index in largest_classes)
        scores = np.mean([score_bursts(dataset, seed) for seed in range(seed_count)], axis=0)
        print_row(dataset.name, f"{whole_count} of {len(largest_classes)}", *scores)


if __name__ == "__main__":
    main()
