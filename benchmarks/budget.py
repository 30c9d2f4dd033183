"""Test accuracy of a linear probe on a few concepts, by the way that they were chosen."""

from pathlib import Path

import click
import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ShuffleSplit
from sklearn.preprocessing import StandardScaler, normalize
from timing import data_argument, describe_machine, measure_seconds, print_row

from conceptfilter import CosineSimilarities, SpectralConceptSelector, list_images

BUDGETS = 20, 50
MAX_TRAINING_ROWS = 3000
METHODS = "random", "variance", "spectral", "diverse", "diverse with y"


def choose_concepts(
    images: np.ndarray, texts: np.ndarray, truth: np.ndarray, count: int, seed: int
) -> list[np.ndarray]:
    """Return the columns that each of `METHODS` chooses."""
    similarities = CosineSimilarities(images, texts)
    return [
        np.random.default_rng(seed).permutation(len(texts))[:count],
        np.argsort(-softmax(100 * images @ texts.T, axis=1).var(axis=0))[:count],
        *(
            SpectralConceptSelector(n_concepts=count, method=method).fit(similarities, y).selected_
            for method, y in (("spectral", None), ("diverse", None), ("diverse", truth))
        ),
    ]


def score_methods(images: np.ndarray, texts: np.ndarray, truth: np.ndarray, split_count: int) -> np.ndarray:
    """Return the mean accuracy in per cent, of shape (budgets, methods)."""
    scores = np.zeros((len(BUDGETS), len(METHODS)))
    splits = ShuffleSplit(split_count, train_size=min(2 * len(images) // 3, MAX_TRAINING_ROWS), random_state=0)
    for seed, (train, _) in enumerate(splits.split(images)):
        test = np.setdiff1d(range(len(images)), train)
        for row, budget in enumerate(BUDGETS):
            for column, concepts in enumerate(choose_concepts(images[train], texts, truth[train], budget, seed)):
                features = StandardScaler().fit(images[train] @ texts[concepts].T).transform(images @ texts[concepts].T)
                probe = LogisticRegression(max_iter=1000).fit(features[train], truth[train])
                scores[row, column] += 100 * probe.score(features[test], truth[test]) / split_count
    return scores


@click.command()
@data_argument
@click.option("--set", "names", multiple=True, default=("cub50", "cars", "cifar100"))
@click.option("--embeddings", type=Path, help="A directory with SET.MODEL.npy and tags.MODEL.npy.  [default: DATA's]")
@click.option("--model", default="b16")
@click.option("--splits", "split_count", default=3)
def main(data: Path, names: list[str], embeddings: Path | None, model: str, split_count: int) -> None:
    describe_machine("numpy", "scikit-learn")
    print_row("set", "concepts", *METHODS, "diverse / default time")
    for name in names:
        images, texts = (
            normalize(np.load((embeddings or data / "embeddings") / f"{stem}.{model}.npy").astype(np.float32))
            for stem in (name, "tags")
        )
        manifest = data / ("cub50/manifest.csv" if name == "cub50" else f"manifests/{name}.csv")
        truth = np.array(list_images(manifest, require_files=False).truth)
        similarities = CosineSimilarities(images, texts)
        default_seconds = measure_seconds(lambda X=similarities: SpectralConceptSelector().fit(X))
        for budget, scores in zip(BUDGETS, score_methods(images, texts, truth, split_count), strict=True):
            selector = SpectralConceptSelector(n_concepts=budget, method="diverse")
            seconds = measure_seconds(lambda X=similarities, selector=selector: selector.fit(X))
            print_row(name, budget, *scores, seconds / default_seconds)


if __name__ == "__main__":
    main()
