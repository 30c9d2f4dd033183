"""The default `fit` beside scikit-learn's randomized PCA, the float32 Gram route and a bare softmax."""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import scipy.linalg
import scipy.special
from sklearn.decomposition import PCA
from timing import data_argument, describe_machine, measure_command_seconds, measure_seconds, print_row

from conceptfilter import CosineSimilarities, Embeddings, SpectralConceptSelector, load_dictionary
from conceptfilter.spectral.spectrum import count_to_cumulative_threshold, select_by_score

MODELS = {"b16": "ViT-B-16:openai", "l14": "ViT-L-14:openai"}
IMAGE_SETS = ("cub50.l14", "cars.b16", "cifar100.b16")
DICTIONARIES = ("tags", "openimages", "wordnet")


def load_text_embeddings(data: Path, dictionary: str, model: str) -> np.ndarray:
    if dictionary == "tags":
        return np.load(data / f"embeddings/tags.{model}.npy")
    from conceptfilter.clip import Clip

    source = dictionary if dictionary == "wordnet" else data / f"dictionaries/{dictionary}.csv"
    return Embeddings.of_concepts(Clip(MODELS[model]), load_dictionary(source)).vectors


def softmax(cosines: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """In place on one copy, which is quicker than scipy's."""
    q = np.multiply(cosines, 100, dtype=dtype)
    q -= q.max(axis=1, keepdims=True)
    np.exp(q, out=q)
    q /= q.sum(axis=1, keepdims=True)
    return q


def select_by_randomized_pca(cosines: np.ndarray, rank: int) -> np.ndarray:
    pca = PCA(rank, svd_solver="randomized", copy=False, random_state=0).fit(softmax(cosines))
    return select_by_score(pca.explained_variance_.astype(float) @ pca.components_**2, 0.99)


def select_by_gram(cosines: np.ndarray, dtype: type = np.float32) -> tuple[int, np.ndarray]:
    """Eq. 6-9 through the N x N problem. In float64 this is the reference."""
    q = softmax(cosines, dtype)
    q -= q.mean(axis=0)
    values, vectors = scipy.linalg.eigh((q @ q.T).T, driver="evd", overwrite_a=True, check_finite=False)
    rank = count_to_cumulative_threshold(values[::-1].astype(float), 0.95 * values.sum(dtype=float))
    return rank, select_by_score(((vectors[:, -rank:].T @ q) ** 2).sum(axis=0, dtype=float), 0.99)


def compare_solvers(name: str, cosines: np.ndarray, runs: int, reference: type) -> None:
    selector = SpectralConceptSelector()
    ours = measure_seconds(partial(selector.fit, cosines), runs)
    results = {}
    gram = measure_seconds(lambda: results.update(exact=select_by_gram(cosines)))
    rank, exact = results["exact"] if reference is np.float32 else select_by_gram(cosines, reference)
    pca = measure_seconds(lambda: results.update(pca=select_by_randomized_pca(cosines, rank)))
    print_row(
        name,
        "{:,} x {:,}".format(*cosines.shape),
        f"{selector.n_components_} ({rank})",
        len(exact),
        len(np.setxor1d(selector.selected_, exact)),
        len(np.setxor1d(results["pca"], exact)),
        measure_seconds(partial(softmax, cosines)),
        ours,
        pca,
        gram,
        f"{pca / ours:.1f}x",
        f"{gram / ours:.1f}x",
    )


def measure_command_overhead(cosines: np.ndarray, runs: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "sims.npy"), cosines)
        Path(directory, "names.txt").write_text("\n".join(f"concept {column}" for column in range(cosines.shape[1])))
        options = "--sims", "sims.npy", "--concepts", "names.txt", "--quiet"
        command = measure_command_seconds("conceptfilter", "select", *options, runs=runs, directory=directory)
    print_row("command", command, "library", measure_seconds(partial(SpectralConceptSelector().fit, cosines), runs))


@click.command()
@data_argument
@click.option("--images", "image_sets", multiple=True, default=IMAGE_SETS)
@click.option("--dictionary", "dictionaries", multiple=True, default=DICTIONARIES, type=click.Choice(DICTIONARIES))
@click.option("--rows", type=int, help="Use a random sample of this many images.")
@click.option("--runs", default=3, help="Of our fit. The peers run once.")
@click.option("--float64", is_flag=True, help="Judge accuracy by the float64 Gram route, not by the float32 one.")
@click.option("--command", is_flag=True, help="Time `conceptfilter select --sims` instead of the peers.")
def main(
    data: Path,
    image_sets: list[str],
    dictionaries: list[str],
    rows: int | None,
    runs: int,
    float64: bool,
    command: bool,
) -> None:
    describe_machine("numpy", "scipy", "scikit-learn")
    if not command:
        print_row(
            "data",
            "shape",
            "k (exact)",
            "kept",
            "ours differ",
            "PCA's differ",
            "softmax s",
            "ours s",
            "PCA s",
            "Gram s",
            "vs PCA",
            "vs Gram",
        )
    for image_set in image_sets:
        images = np.load(data / f"embeddings/{image_set}.npy")
        images = np.random.default_rng(0).permutation(images)[:rows] if rows else images
        for dictionary in dictionaries:
            cosines = CosineSimilarities(images, load_text_embeddings(data, dictionary, image_set[-3:]))[:]
            if command:
                measure_command_overhead(cosines, runs)
            else:
                compare_solvers(f"{image_set}, {dictionary}", cosines, runs, np.float64 if float64 else np.float32)


if __name__ == "__main__":
    main()
