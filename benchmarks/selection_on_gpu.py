"""Selection on a GPU, from embeddings in host memory to the selected concepts, beside two plain torch routes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from synthetic import blend_embeddings
from timing import data_argument, describe_machine, measure_seconds, print_row

from conceptfilter import CosineSimilarities, SpectralConceptSelector

BLEND_SHAPE = 127_000, 67_186  # ImageNet-100 x WordNet
MAX_GRAM_SIZE = 10_000


def compute_centred_softmax(images: np.ndarray, texts: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Work in place, so that the blends need one matrix of 32 GiB and not two."""
    unit_images, unit_texts = (
        torch.nn.functional.normalize(torch.from_numpy(rows).cuda().to(dtype)) for rows in (images, texts)
    )
    probabilities = (100 * unit_images) @ unit_texts.T
    for block in probabilities.split(8192):
        torch.softmax(block, dim=1, out=block)
    return probabilities.sub_(probabilities.mean(dim=0))


def count_to_fraction(values: torch.Tensor, fraction: float, total: torch.Tensor) -> int:
    return int((values.double().cumsum(0) < fraction * total).sum()) + 1


def select_by_score(scores: torch.Tensor) -> np.ndarray:
    ordered, columns = scores.double().sort(descending=True)
    return columns[: count_to_fraction(ordered, 0.99, ordered.sum())].cpu().numpy()


def select_by_gram(images: np.ndarray, texts: np.ndarray, dtype: torch.dtype = torch.float32) -> tuple[int, np.ndarray]:
    centred = compute_centred_softmax(images, texts, dtype)
    values, vectors = torch.linalg.eigh(centred @ centred.T)
    rank = count_to_fraction(values.flip(0), 0.95, values.double().sum())
    return rank, select_by_score((vectors[:, -rank:].T @ centred).square().sum(dim=0))


def select_by_svd_lowrank(images: np.ndarray, texts: np.ndarray, rank: int) -> np.ndarray:
    _, singular_values, vectors = torch.svd_lowrank(compute_centred_softmax(images, texts, torch.float32), rank + 10)
    return select_by_score((vectors[:, :rank] * singular_values[:rank]).square().sum(dim=1))


def select_by_iteration(images: np.ndarray, texts: np.ndarray, rank: int) -> tuple[int, np.ndarray]:
    """The reference where the Gram matrix does not fit: ten subspace iterations on twice the expected rank."""
    centred = compute_centred_softmax(images, texts, torch.float32)
    total = torch.linalg.vector_norm(centred, dim=1).double().square().sum()
    _, singular_values, vectors = torch.svd_lowrank(centred, 2 * rank, niter=10)
    rank = count_to_fraction(singular_values.square(), 0.95, total)
    return rank, select_by_score((vectors[:, :rank] * singular_values[:rank]).square().sum(dim=1))


def fit_selector(images: np.ndarray, texts: np.ndarray) -> SpectralConceptSelector:
    return SpectralConceptSelector().fit(CosineSimilarities(torch.from_numpy(images).cuda(), texts))


def measure[Result](function: Callable[[], Result], run_count: int) -> tuple[Result, float, float]:
    """Return the result of a warm-up call, the median seconds of further calls, and the peak GiB on the device."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return function(), measure_seconds(function, run_count, 0), torch.cuda.max_memory_allocated() / 2**30


def compare_solvers(name: str, images: np.ndarray, texts: np.ndarray) -> None:
    has_gram = len(images) <= MAX_GRAM_SIZE
    run_count = 7 if has_gram else 3
    selector, seconds, peak = measure(partial(fit_selector, images, texts), run_count)
    rank, expected = (
        select_by_gram(images, texts, torch.float64)
        if has_gram
        else select_by_iteration(images, texts, selector.n_components_)
    )
    lowrank, lowrank_seconds, lowrank_peak = measure(partial(select_by_svd_lowrank, images, texts, rank), run_count)
    gram_seconds = measure(partial(select_by_gram, images, texts), run_count)[1] if has_gram else np.inf
    print_row(
        f"{name}, {len(images):,} x {len(texts):,}",
        f"{selector.n_components_} ({rank})",
        len(expected),
        f"{len(np.setxor1d(selector.selected_, expected))}, {len(np.setxor1d(lowrank, expected))}",
        seconds,
        lowrank_seconds,
        gram_seconds if has_gram else "",
        f"{min(lowrank_seconds, gram_seconds) / seconds:.1f}x",
        f"{peak:.1f}, {lowrank_peak:.1f}",
    )


@click.command()
@data_argument
@click.option("--images", "image_sets", multiple=True, default=("cars", "cifar100"))
@click.option("--blends/--no-blends", default=True, help="Also enlarge each set by blending its embeddings.")
def main(data: Path, image_sets: list[str], blends: bool) -> None:
    describe_machine("torch")
    click.echo(f"{torch.cuda.get_device_name()}\n")
    print_row("input", "k (exact)", "kept", "differ: ours, lowrank", "ours s", "lowrank s", "Gram s", "ratio", "GiB")
    texts = np.load(data / "embeddings/tags.b16.npy").astype(np.float32)
    sets = {name: np.load(data / f"embeddings/{name}.b16.npy").astype(np.float32) for name in image_sets}
    for name, images in sets.items():
        compare_solvers(name, images, texts)
    for name, images in sets.items() if blends else ():
        compare_solvers(
            f"{name} blends", blend_embeddings(images, BLEND_SHAPE[0]), blend_embeddings(texts, BLEND_SHAPE[1])
        )


if __name__ == "__main__":
    main()
