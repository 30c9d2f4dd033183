"""`CategoryDiscovery` at five labels a known class: accuracy, count, calibration, suspect labels and rejection."""

from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
from few_labels import (
    Dataset,
    add_dataset_options,
    compute_accuracy,
    compute_calibration_error,
    load_datasets,
    match_clusters,
)
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from timing import describe_machine, print_row

from gcd_trainer import CategoryDiscovery


def score_first_pass(dataset: Dataset, seed: int) -> list[float]:
    """Return All, the count, the calibration error, the errors in the least confident fifth, and the suspects."""
    labels = dataset.draw_labels(seed)
    model, is_scored = CategoryDiscovery(random_state=seed).fit(dataset.sources, labels), labels < 0
    is_right = (match_clusters(model.labels_, dataset.truth, is_scored) == dataset.truth)[is_scored]
    confidence = model.confidence_[is_scored]
    calibration_error = compute_calibration_error(confidence, is_right)
    captured = np.sum(~is_right[np.argsort(confidence)[: len(is_right) // 5]]) / max(np.sum(~is_right), 1)
    false_alarms = len(model.model_.find_suspected_label_errors()) / np.sum(~is_scored)
    return [100 * is_right.mean(), len(model.classes_), calibration_error, 100 * captured, 100 * false_alarms]


def score_peers(dataset: Dataset) -> list[float]:
    """Return All of k-means told the count, and of UMAP with HDBSCAN if it is installed, each on its best encoder."""
    peers = [KMeans(int(dataset.truth.max()) + 1, random_state=0).fit_predict]
    if find_spec("umap"):
        peers.append(cluster_with_umap)
    labels = dataset.draw_labels(0)
    scores = [max(compute_accuracy(fit(source), dataset.truth, labels) for source in dataset.sources) for fit in peers]
    return [*scores, np.nan][:2]


def cluster_with_umap(embeddings: np.ndarray) -> np.ndarray:
    """The settings are BERTopic's. A row that HDBSCAN leaves out joins its nearest clustered row."""
    from umap import UMAP

    reduced = UMAP(n_components=5, min_dist=0, metric="cosine", random_state=0, n_jobs=1).fit_transform(embeddings)
    clusters = HDBSCAN(10, copy=True).fit_predict(reduced)
    return KNeighborsClassifier(1).fit(reduced[clusters >= 0], clusters[clusters >= 0]).predict(reduced)


def measure_wrong_label_recall(dataset: Dataset, seed: int) -> float:
    """Give a tenth of the labelled rows, at least two, another known class."""
    rng, labels = np.random.default_rng(seed), dataset.draw_labels(seed)
    rows = rng.permutation(np.flatnonzero(labels >= 0))[: max(np.sum(labels >= 0) // 10, 2)]
    labels[rows] = [rng.choice(np.setdiff1d(labels, [-1, label])) for label in labels[rows]]
    suspects = CategoryDiscovery().fit(dataset.sources, labels).model_.find_suspected_label_errors()
    return 100 * float(np.isin(rows, [row for row, _ in suspects]).mean())


def measure_rejection(dataset: Dataset, others: list[Dataset]) -> list[float]:
    """Fit 70% of three quarters of the classes. Return the rest's kept share, others' rejected share, and an AUROC."""
    is_seen = dataset.truth % 4 != 1
    is_fitted = is_seen & (np.random.default_rng(0).random(len(is_seen)) < 0.7)
    model = CategoryDiscovery().fit(
        [source[is_fitted] for source in dataset.sources], dataset.draw_labels(0)[is_fitted]
    )
    _, is_rejected, scores = model.predict_rows([source[~is_fitted] for source in dataset.sources])
    widths = [source.shape[1] for source in dataset.sources]
    rejected = [
        model.predict_rows([source[::10] for source in other.sources]).is_rejected.mean()
        for other in others
        if other is not dataset and [source.shape[1] for source in other.sources] == widths
    ]
    kept = 100 * (1 - is_rejected[is_seen[~is_fitted]].mean())
    return [kept, 100 * np.mean(rejected or np.nan), roc_auc_score(is_seen[~is_fitted], scores)]


@click.command()
@add_dataset_options
@click.option("--seeds", "seed_count", default=3)
def main(data: Path, directory: Path | None, names: list[str], seed_count: int) -> None:
    describe_machine("numpy", "scikit-learn")
    print_row(
        *("set", "classes", "All", "count", "calibration error", "errors in fifth", "false alarms"),
        *("k-means", "UMAP + HDBSCAN", "count: one label", "none", "wrong labels found", "kept", "rejected", "AUROC"),
    )
    datasets = list(load_datasets(data, directory, names))
    for dataset in datasets:
        class_count, sources = int(dataset.truth.max()) + 1, dataset.sources
        first_pass = np.mean([score_first_pass(dataset, seed) for seed in range(seed_count)], axis=0)
        counts = [len(CategoryDiscovery().fit(sources, dataset.draw_labels(0, count)).classes_) for count in (1, 0)]
        print_row(
            dataset.name,
            class_count,
            *first_pass,
            *score_peers(dataset),
            *counts,
            np.mean([measure_wrong_label_recall(dataset, seed) for seed in range(seed_count)]),
            *measure_rejection(dataset, datasets),
        )


if __name__ == "__main__":
    main()
