"""Whole `gcd-train` runs at five labels a known class, beside the same clustering without the later stages."""

import re
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from few_labels import Dataset, compute_accuracy, compute_calibration_error, match_clusters
from timing import print_row

from conceptfilter import ImageList, defaults, list_images
from conceptfilter.clip import Clip
from gcd_trainer import CategoryDiscovery, train
from gcd_trainer.cluster.naming import is_name_of_class
from gcd_trainer.cluster.space import compute_teacher_features
from gcd_trainer.run.directory import RunDirectory, TrainedModel


def evaluate_names(model: TrainedModel, images: ImageList) -> list[tuple[str, str, bool]]:
    """List each stated name with its cluster's commonest class, and whether it names that."""
    assignments, truth, evaluations = np.array(model.clusters.assignments), np.array(images.truth), []
    for cluster, name in enumerate(model.clusters.names):
        if cluster >= len(images.known_classes) and not re.match(r"(new|cluster) \d", name):
            commonest = str(Counter(truth[assignments == cluster]).most_common(1)[0][0])
            evaluations.append((name, commonest, is_name_of_class(name, commonest)))
    return evaluations


def score_earlier_stages(
    model: TrainedModel, directory: Path, truth: np.ndarray, labels: np.ndarray, seed: int
) -> list[float]:
    """Return All from the frozen embeddings alone, and with the concepts. Needs the teacher to be the student."""
    config, boundaries = model.config, np.cumsum(model.clusterer.model_.reference.fusion.widths)[:-1]
    _, frozen, *others = np.split(np.load(directory / "embeddings.npy").astype(np.float32), boundaries, axis=1)
    texts = Clip(config.settings.teacher).embed_concepts(config.concepts, config.settings.recipe.concept_prompt)
    with_concepts = compute_teacher_features(frozen, frozen @ texts.T / defaults.TEMPERATURE)
    clusterer = CategoryDiscovery(len(model.clusters.names), seed)
    return [
        compute_accuracy(clusterer.fit_predict([source, *others], labels), truth, labels)
        for source in (frozen, with_concepts)
    ]


@click.command()
@click.argument("manifests", nargs=-1, type=click.Path(exists=True))
@click.option("--seed", "seeds", multiple=True, default=(0, 1, 2), help="Draws the labels, and seeds the run.")
@click.option("--concepts", multiple=True)
@click.option("--teacher")
def main(manifests: list[str], seeds: list[int], concepts: list[str], teacher: str | None) -> None:
    print_row("set", "seed", "frozen", "with concepts", "whole run", "count", "calibration error", "names", "right")
    for manifest in manifests:
        listed = list_images(manifest)
        dataset = Dataset.from_images(Path(manifest).parent.name, [], listed)
        for seed in seeds:
            labels = dataset.draw_labels(seed)
            names = [name if label >= 0 else None for name, label in zip(listed.truth, labels, strict=True)]
            images = replace(listed, labels=names)
            with tempfile.TemporaryDirectory() as output_directory:
                summary = train(images, concepts=concepts, teacher=teacher, seed=seed, out=output_directory)
                model = RunDirectory(Path(output_directory)).read_model()
                earlier_accuracies = score_earlier_stages(model, Path(output_directory), dataset.truth, labels, seed)
            is_right = match_clusters(model.clusterer.labels_, dataset.truth, labels < 0) == dataset.truth
            error = compute_calibration_error(model.clusterer.confidence_[labels < 0], is_right[labels < 0])
            evaluations = evaluate_names(model, images)
            scores = summary.metrics["all"], summary.metrics["classes"], error
            print_row(
                dataset.name,
                seed,
                *earlier_accuracies,
                *scores,
                len(evaluations),
                sum(is_right for *_, is_right in evaluations),
            )
            click.echo(
                "; ".join(f"{name} for {truth}" for name, truth, is_right in evaluations if not is_right), err=True
            )


if __name__ == "__main__":
    main()
