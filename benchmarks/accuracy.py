"""Accuracy, class count, names and time on a manifest with a `truth` column."""

import io
import json
import re
import shlex
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import click
import numpy as np
from timing import measure_seconds, print_row

from conceptfilter import ImageList, Similarities, list_images, load_dictionary
from conceptfilter.clip import Clip
from conceptfilter.io.tables import write_table
from gcd_trainer.cli import train_command
from gcd_trainer.run.directory import RunDirectory


def sample_long_tail(images: ImageList) -> ImageList:
    """Subsample the classes in a random order, the last to a tenth."""
    rng, classes, rows = np.random.default_rng(7), np.array(images.true_classes), []
    order = rng.permutation(np.unique(classes))
    for name, fraction in zip(order, np.geomspace(1, 0.1, len(order)), strict=True):
        members = rng.permutation(np.flatnonzero(classes == name))
        rows += members[: max(2, round(fraction * len(members)))].tolist()
    return images.take(sorted(rows))


def normalise_names(names) -> np.ndarray:
    return np.array([re.sub(r"[\W_]", "", name.lower()) for name in names])


def score_names(run: RunDirectory, images: ImageList, dictionary: str) -> str:
    """Compare the cluster's name and the image's top concept, on new classes whose name is in the dictionary."""
    model = run.read_model()
    settings = model.config.settings
    similarities = Similarities.compute(Clip(settings.teacher, settings.resize), images, load_dictionary(dictionary))
    words, truth = normalise_names(similarities.about.concepts), normalise_names(images.true_classes)
    rows = np.flatnonzero(np.isin(truth, words) & ~np.isin(images.true_classes, images.known_classes))
    if not len(rows):
        return "-"
    cluster_names = normalise_names(model.clusters.names)[model.clusters.assignments][rows]
    top_concepts = words[similarities.matrix[rows].argmax(1)]
    return f"{np.mean(cluster_names == truth[rows]):.0%}, {np.mean(top_concepts == truth[rows]):.0%} of {len(rows):,}"


@click.command()
@click.argument("manifest", type=click.Path(exists=True))
@click.argument("dictionary")
@click.argument("variants", nargs=-1)
@click.option("--seeds", default=1)
@click.option("--long-tail", is_flag=True, help="Use a 10:1 subsample.")
@click.option("--keep", type=click.Path(path_type=Path), help="Leave the last run in this directory.")
def main(manifest: str, dictionary: str, variants: list[str], seeds: int, long_tail: bool, keep: Path | None) -> None:
    """Each VARIANT is a quoted string of options for gcd-train, such as "--classes 50". Put -- before the first."""
    images = sample_long_tail(list_images(manifest)) if long_tail else list_images(manifest)
    print_row("options", "classes", "All", "Old", "New", "per class", "All by seed", "names right: ours, own", "s")
    with tempfile.TemporaryDirectory() as temporary_directory:
        data, run = Path(temporary_directory, "manifest.csv"), RunDirectory(keep or Path(temporary_directory, "run"))
        rows = zip(images.paths, images.labels, images.truth, strict=True)
        write_table(data, [{"path": path, "label": label, "truth": truth} for path, label, truth in rows])
        for variant in variants or [""]:
            times, runs = [], []
            for seed in range(seeds):
                options = f"--data={data}", f"--concepts={dictionary}", f"--out={run.path}", f"--seed={seed}", "-q"
                arguments = [*options, "--overwrite", *shlex.split(variant)]
                with redirect_stdout(io.StringIO()):
                    times.append(measure_seconds(partial(train_command, arguments, standalone_mode=False)))
                runs.append(json.loads((run.path / "metrics.json").read_text()))
            means = [np.mean([metrics[part] for metrics in runs]) for part in ("all", "old", "new", "per_class")]
            by_seed = ", ".join(f"{metrics['all']:.1f}" for metrics in runs)
            names = score_names(run, images, dictionary)
            print_row(variant, runs[-1]["classes"], *means, by_seed, names, round(np.median(times)))


if __name__ == "__main__":
    main()
