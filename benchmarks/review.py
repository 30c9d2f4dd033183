"""`ActiveLearner` with a simulated reviewer who knows the truth: questions, the grid, and the time of an update."""

import copy
from pathlib import Path

import click
import numpy as np
from few_labels import Dataset, add_dataset_options, compute_accuracy, load_datasets, match_clusters
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from synthetic import blend_embeddings
from timing import describe_machine, measure_seconds, print_row

from gcd_trainer import ActiveLearner

PAGE_SIZE = 48
SUGGESTION_COUNT = 3  # the classes that a photo suggests under the pointer
TARGET_ACCURACY = 99


def list_batch_sizes(dataset: Dataset, answers_per_class: int) -> np.ndarray:
    """Ask half as many questions at a time as there are classes."""
    return np.diff(np.arange(2 * answers_per_class + 1) * (dataset.truth.max() + 1) // 2)


def simulate_questions(
    learner: ActiveLearner, dataset: Dataset, labels: np.ndarray, answers_per_class: int
) -> list[float]:
    scores = [compute_accuracy(learner.labels_, dataset.truth, labels)]
    for size in list_batch_sizes(dataset, answers_per_class):
        rows = learner.select_queries(size)
        scores.append(compute_accuracy(learner.add_labels(rows, dataset.truth[rows]).labels_, dataset.truth, labels))
    return scores


def simulate_margin_sampling(dataset: Dataset, labels: np.ndarray) -> list[float]:
    features = normalize(np.hstack([normalize(source - source.mean(axis=0)) for source in dataset.sources]))
    answers, scores = labels.copy(), []
    for size in [*list_batch_sizes(dataset, 8), 0]:
        model = LogisticRegression(alpha=1 / 30).fit(features[answers >= 0], answers[answers >= 0])
        probabilities = model.predict_proba(features)
        predicted = np.where(answers >= 0, answers, model.classes_[probabilities.argmax(axis=1)])
        scores.append(100 * float(np.mean((predicted == dataset.truth)[labels < 0])))
        second, first = np.sort(probabilities, axis=1)[:, -2:].T
        rows = np.argsort(first - second + (answers >= 0))[:size]
        answers[rows] = dataset.truth[rows]
    return scores


def count_page_actions(shown: np.ndarray, truth: np.ndarray, is_suggested: np.ndarray | None = None) -> int:
    """Count a click for each wrong photo, two for a run of them, a key for each class, and one confirmation.

    The key is not needed for a class that is suggested on each of its wrong photos (`is_suggested`).
    """
    targets, action_count = np.where(shown == truth, -1, truth), 1
    runs = np.split(targets, np.flatnonzero(np.diff(targets)) + 1)
    for target in set(targets) - {-1}:
        with_key = 1 + sum(min(len(run), 2) for run in runs if run[0] == target)
        needs_key = is_suggested is None or not is_suggested[targets == target].all()
        action_count += with_key if needs_key else min(with_key, np.sum(targets == target))
    return int(action_count)


def find_suggested_rows(learner: ActiveLearner, rows: np.ndarray, classes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """`classes` has the true class that each of the learner's classes stands for."""
    order = np.argsort(-learner.estimator_.model_.compute_fitted_probabilities(rows), axis=1)
    return (classes[order[:, : 1 + SUGGESTION_COUNT]] == truth[rows, None]).any(axis=1)


def simulate_paging(learner: ActiveLearner, dataset: Dataset, labels: np.ndarray, uses_suggestions: bool) -> int:
    """Correct the first pass cluster by cluster, the typical photos first, without reclustering."""
    truth, clusters = dataset.truth, learner.labels_
    shown, action_count = match_clusters(clusters, truth, labels < 0), 0
    classes = np.full(len(learner.estimator_.classes_), -1)
    classes[learner.estimator_.model_.clusters] = shown
    for cluster in np.unique(clusters):
        rows = np.flatnonzero((clusters == cluster) & (labels < 0))
        action_count += cluster not in labels  # its name
        for start in range(0, len(rows), PAGE_SIZE):
            if 100 * np.mean((shown == truth)[labels < 0]) >= TARGET_ACCURACY:
                return action_count
            page = rows[np.argsort(-learner.confidence_[rows])[start : start + PAGE_SIZE]]
            is_suggested = find_suggested_rows(learner, page, classes, truth) if uses_suggestions else None
            action_count += count_page_actions(shown[page], truth[page], is_suggested)
            shown[page] = truth[page]
    return action_count


def simulate_grid(learner: ActiveLearner, dataset: Dataset, labels: np.ndarray) -> int:
    """Answer as many questions as there are new clusters, then correct pages of doubtful photos."""
    truth, action_count = dataset.truth, len(set(learner.labels_) - set(labels))
    learner.add_labels(rows := learner.select_queries(action_count), truth[rows])
    while 100 * np.mean((learner.labels_ == truth)[labels < 0]) < TARGET_ACCURACY:
        page = learner.select_doubtful(PAGE_SIZE)[:PAGE_SIZE]
        is_suggested = find_suggested_rows(learner, page, learner.estimator_.classes_, truth)
        action_count += count_page_actions(learner.labels_[page], truth[page], is_suggested)
        learner.add_labels(page, truth[page])
    return action_count


def time_updates(dataset: Dataset) -> None:
    print_row("rows", "fit s", "add_labels s", "select_queries s")
    labels = dataset.draw_labels(0)
    for row_count in (10_000, 100_000):
        embeddings = np.vstack([dataset.sources[0], blend_embeddings(dataset.sources[0], row_count - len(labels), 0.4)])
        learners: list[ActiveLearner] = []
        padded = np.pad(labels, (0, row_count - len(labels)), constant_values=-1)
        fit_seconds = measure_seconds(lambda X=embeddings, y=padded, out=learners: out.append(ActiveLearner(X, y)))
        learner, rows = learners[0], iter(np.flatnonzero(labels < 0))
        update_seconds = measure_seconds(
            lambda on=learner, rows=rows: on.add_labels(row := next(rows), dataset.truth[row]), 7
        )
        print_row(f"{row_count:,}", fit_seconds, update_seconds, measure_seconds(learner.select_queries, 3))


@click.command()
@add_dataset_options
@click.option("--time", "times_updates", is_flag=True, help="Only time updates, on blends of the last set.")
def main(data: Path, directory: Path | None, names: list[str], times_updates: bool) -> None:
    describe_machine("numpy", "scikit-learn")
    if times_updates:
        return time_updates(*load_datasets(data, directory, names[-1:]))
    print_row("set", "0", "1", "4", "8", "peer: 4", "8", "worst step", "grid actions", "paging", "with suggestions")
    for dataset in load_datasets(data, directory, names):
        labels = dataset.draw_labels(0)
        learner = ActiveLearner(dataset.sources, labels)
        ours = simulate_questions(copy.deepcopy(learner), dataset, labels, 8)
        peer = simulate_margin_sampling(dataset, labels)
        paging_actions = [
            simulate_paging(learner, dataset, labels, uses_suggestions) for uses_suggestions in (False, True)
        ]
        scores = [*(ours[step] for step in (0, 2, 8, 16)), peer[8], peer[16], np.diff(ours).min()]
        print_row(dataset.name, *scores, simulate_grid(learner, dataset, labels), *paging_actions)
    return None


if __name__ == "__main__":
    main()
