"""Selection from embeddings against WordNet as the images grow: time, one streamed softmax pass, peak memory.

The images are blends of two real cars with a little noise, so that no two are alike.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
from selection import load_text_embeddings, softmax
from synthetic import blend_embeddings
from threadpoolctl import threadpool_limits
from timing import data_argument, describe_machine, measure_seconds, print_row

from conceptfilter import CosineSimilarities

# A process of its own, so that its peak memory is the fit's alone. Linux only.
FIT = """
import re, time, numpy, conceptfilter
selector = conceptfilter.SpectralConceptSelector()
images, texts = numpy.load("images.npy"), numpy.load("texts.npy")
start = time.perf_counter()
selector.fit(conceptfilter.CosineSimilarities(images, texts))
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 2**20
print(time.perf_counter() - start, peak, selector.n_components_, len(selector.selected_))
"""


def run_softmax_pass(similarities: CosineSimilarities) -> None:
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda start: softmax(similarities[start : start + 256])[0, 0], range(0, len(similarities), 256)))


@click.command()
@data_argument
@click.option("--images", "counts", multiple=True, default=[5_000, 50_000])
def main(data: Path, counts: list[int]) -> None:
    describe_machine("numpy", "scipy")
    cars, texts = np.load(data / "embeddings/cars.b16.npy"), load_text_embeddings(data, "wordnet", "b16")
    print_row("shape", "k", "kept", "fit s", "one pass s", "ratio", "peak GiB")
    for count in counts:
        images = blend_embeddings(cars, count)
        with tempfile.TemporaryDirectory() as directory:
            np.save(Path(directory, "images.npy"), images)
            np.save(Path(directory, "texts.npy"), texts)
            fit, peak, rank, kept = map(
                float, subprocess.check_output([sys.executable, "-c", FIT], cwd=directory).split()
            )
        floor = measure_seconds(lambda: run_softmax_pass(CosineSimilarities(images, texts)))  # noqa: B023
        print_row(f"{count:,} x {len(texts):,}", int(rank), int(kept), fit, floor, f"{fit / floor:.1f}x", peak)


if __name__ == "__main__":
    main()
