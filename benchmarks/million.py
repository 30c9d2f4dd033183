"""Clustering of many long-tailed embeddings beside its peers, and the commands on them. Linux only."""

import json
import multiprocessing
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import psutil
from few_labels import compute_accuracy
from long_tail import LongTail, create_long_tail
from synthetic import write_photos
from timing import data_argument, describe_machine, measure_seconds, print_row

from conceptfilter.io import write_table

PHOTO_COUNT = 200


def prepare_category_discovery(data: LongTail) -> Callable[[], np.ndarray]:
    from gcd_trainer import CategoryDiscovery

    return lambda: CategoryDiscovery().fit_predict(data.embeddings, data.labels)


def prepare_kmeans(data: LongTail) -> Callable[[], np.ndarray]:
    from sklearn.cluster import KMeans

    return lambda: KMeans(data.truth.max() + 1, random_state=0).fit_predict(data.embeddings)


def prepare_faiss(data: LongTail) -> Callable[[], np.ndarray]:
    import faiss

    def cluster() -> np.ndarray:
        (kmeans := faiss.Kmeans(data.embeddings.shape[1], int(data.truth.max()) + 1)).train(data.embeddings)
        return kmeans.assign(data.embeddings)[1]

    return cluster


def prepare_umap(data: LongTail) -> Callable[[], np.ndarray]:
    """Needs umap-learn. The settings are BERTopic's."""
    from sklearn.cluster import HDBSCAN
    from umap import UMAP

    reducer = UMAP(n_components=5, min_dist=0, metric="cosine")
    return lambda: HDBSCAN(10, copy=False).fit_predict(reducer.fit_transform(np.array(data.embeddings)))


METHODS = {"ours": prepare_category_discovery, "kmeans": prepare_kmeans, "faiss": prepare_faiss, "umap": prepare_umap}


def run_method(name: str, arguments: tuple, output: Path) -> None:
    cluster, start = METHODS[name](create_long_tail(*arguments)), time.perf_counter()
    np.savez(output, clusters=cluster(), seconds=time.perf_counter() - start)


def watch_memory(pid: int, is_running: Callable[[], bool]) -> float:
    """Return the peak GiB of a process and its children, less their mapped files."""
    peak = 0
    while is_running():
        try:
            processes = [parent := psutil.Process(pid), *parent.children(recursive=True)]
            peak = max(peak, sum(info.rss - info.shared for info in map(psutil.Process.memory_info, processes)))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    return peak / 2**30


def count_found_classes(clusters: np.ndarray, truth: np.ndarray, classes: range) -> int:
    """Count the classes that have a cluster which holds most of them, and is mostly them."""
    clusters = np.unique(clusters, return_inverse=True)[1]
    sizes, overlaps = np.bincount(clusters), (np.bincount(clusters[truth == index]) for index in classes)
    return sum(2 * counts.max() > max(counts.sum(), sizes[counts.argmax()]) for counts in overlaps)


def compare_methods(names: list[str], arguments: tuple, directory: Path, timeout: float) -> None:
    data, output = create_long_tail(*arguments), directory / "clusters.npz"
    class_count = data.truth.max() + 1
    print_row("method", "s", "GiB", "clusters", "All", "found of the rarest tenth")
    for name in names:
        output.unlink(missing_ok=True)
        process = multiprocessing.Process(target=run_method, args=(name, arguments, output))
        process.start()
        deadline = time.monotonic() + timeout
        peak = watch_memory(process.pid, lambda: process.is_alive() and time.monotonic() < deadline)  # noqa: B023
        process.kill()
        if not output.exists():
            print_row(name, f"unfinished at {timeout:.0f}", peak)
            continue
        clusters, seconds = np.load(output).values()
        found_count = count_found_classes(clusters, data.truth, range(9 * class_count // 10, class_count))
        accuracy = compute_accuracy(clusters, data.truth, data.labels)
        print_row(name, float(seconds), peak, len(np.unique(clusters)), accuracy, found_count)


def write_manifest(directory: Path, labels: np.ndarray) -> Path:
    """The images are hard links to a few photos."""
    if not (manifest := directory / f"{len(labels)}.csv").exists():
        photos, names = write_photos(directory / "photos", PHOTO_COUNT, 5, (64, 48)).parent, []
        for row in range(len(labels)):
            names.append(name := f"links-{len(labels)}/{row // 1000}/{row}.jpg")
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).hardlink_to(photos / f"{row % PHOTO_COUNT}.jpg")
        cells = (f"class {label}" * (label >= 0) for label in labels.tolist())
        write_table(manifest, [{"path": name, "label": cell} for name, cell in zip(names, cells, strict=True)])
    return manifest


def time_commands(data: LongTail, directory: Path) -> None:
    run, commands = directory / f"run-{time.time_ns()}", Path(sys.executable).parent
    options = "--data", write_manifest(directory, data.labels), "--embeddings", data.embeddings.filename, "--out", run
    start = time.perf_counter()
    with subprocess.Popen([commands / "gcd-train", *options, "-q"], stdout=subprocess.DEVNULL) as training:
        peak = watch_memory(training.pid, lambda: training.poll() is None)
    print_row("gcd-train --embeddings", time.perf_counter() - start, f"{peak:.1f} GiB")

    start = time.perf_counter()
    with subprocess.Popen([commands / "gcd-review", run, "--no-browser"], stdout=subprocess.PIPE, text=True) as server:
        address, query = server.stdout.readline().strip().split("?")
        print_row("gcd-review prints its address", time.perf_counter() - start)

        def post(kind: str, **body: object) -> dict:
            with urllib.request.urlopen(f"{address}api/{kind}?{query}", json.dumps(body).encode()) as response:
                return json.load(response)

        rows = iter(np.flatnonzero(data.labels < 0).tolist())
        print_row("the page's first request", measure_seconds(lambda: post("state")))
        print_row("a question", measure_seconds(lambda: post("question")))
        edit = {"action": "label", "name": "class 0", "revision": 0}
        print_row("an answer", measure_seconds(lambda: post("edit", rows=[next(rows)], **edit), 3))
        server.kill()


@click.command()
@data_argument
@click.argument("directory", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--rows", "row_count", default=1_000_000)
@click.option("--classes", "class_count", default=1000)
@click.option("--min-size", default=50, help="Of the rarest class.")
@click.option("--method", "names", multiple=True, default=("ours", "faiss", "kmeans"), type=click.Choice(list(METHODS)))
@click.option("--timeout", default=np.inf, help="For each method, in seconds.")
@click.option("--commands", "times_commands", is_flag=True, help="Only time gcd-train and gcd-review.")
def main(
    data: Path,
    directory: Path,
    row_count: int,
    class_count: int,
    min_size: int,
    names: list[str],
    timeout: float,
    times_commands: bool,
) -> None:
    """DIRECTORY keeps the generated embeddings, 3 GB for a million rows."""
    describe_machine("numpy", "scikit-learn", "faiss-cpu")
    directory.mkdir(parents=True, exist_ok=True)
    arguments = data, directory / f"{row_count}-{class_count}-{min_size}.npy", row_count, class_count, min_size
    if times_commands:
        return time_commands(create_long_tail(*arguments), directory)
    return compare_methods(names, arguments, directory, timeout)


if __name__ == "__main__":
    main()
