"""The `gcd-` commands."""

__lazy_modules__ = [
    "conceptfilter",
    "conceptfilter.io",
    "conceptfilter.runtime",
    "gcd_trainer.api",
    "gcd_trainer.evaluation.analysis",
    "gcd_trainer.scoring",
    "gcd_trainer.evaluation.splits",
    "gcd_trainer.inputs",
    "gcd_trainer.review.server",
    "gcd_trainer.learner",
    "gcd_trainer.corrections",
    "gcd_trainer.run.documents",
    "gcd_trainer.run.export",
    "gcd_trainer.run.summary",
]

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import click

from conceptfilter import defaults, list_images
from conceptfilter.cli import (
    CONTEXT_SETTINGS,
    EXISTING_FILE,
    EXISTING_PATH,
    OUTPUT_FILE,
    Command,
    combine_options,
    embedding_options,
    reading_options,
    version_option,
)
from conceptfilter.io import check_outputs, format_table, is_dictionary, require_suffix, write_table
from conceptfilter.runtime import join_process_group
from gcd_trainer.api import predict, train
from gcd_trainer.corrections import apply_corrections
from gcd_trainer.evaluation.analysis import analyse
from gcd_trainer.evaluation.benchmarks import BENCHMARKS
from gcd_trainer.evaluation.splits import split_classes
from gcd_trainer.inputs import read_selection_origin
from gcd_trainer.learner import ActiveLearner
from gcd_trainer.presets import PRESETS
from gcd_trainer.recipes import RECIPES, apply_assignments
from gcd_trainer.review.server import serve_review
from gcd_trainer.run.documents import PREDICTIONS, REPORT, RUN_FILES
from gcd_trainer.run.export import ExportMode, check_export, export_clusters
from gcd_trainer.run.summary import RunSummary
from gcd_trainer.scoring import format_scores, summarise_seeds

_PRINTED_CLUSTER_COUNT = 10

_export_options = combine_options(
    click.option(
        "--export", type=click.Path(path_type=Path), help="Also create this directory, with one for each cluster."
    ),
    click.option(
        "--export-mode",
        type=click.Choice(["auto", "symlink", "hardlink", "copy"]),
        default="auto",
        help="How --export adds an image. auto takes the first of the others that works.",
    ),
)


class _TrainerCommand(Command):
    extra = "train"


@click.command(cls=_TrainerCommand, context_settings=CONTEXT_SETTINGS)
@click.option("--data", type=EXISTING_PATH, help="A directory with a subdirectory for each class, or a CSV manifest.")
@click.option("--embeddings", type=EXISTING_FILE, help="Cluster these, one row for each image, and load no model.")
@click.option("--dataset", type=click.Choice(list(BENCHMARKS)), help="A benchmark under --root, instead of --data.")
@click.option("--root", type=click.Path(file_okay=False, path_type=Path), help="The benchmark's directory.")
@click.option("--novel-share", type=float, help="Split a fully labelled set, with this fraction of novel classes.")
@click.option("--dict", "selection", type=EXISTING_FILE, help="Selected concepts. Without it, they are selected first.")
@click.option(
    "--classes", metavar="N|auto|known", help="Known and new classes together.  [default: auto, or a benchmark's]"
)
@click.option("--preset", type=click.Choice(list(PRESETS)), help="The set of models.  [default: the recipe's]")
@click.option("--teacher", help="ARCH:PRETRAINED, hf-hub:REPO or local-dir:DIR.  [default: the preset's]")
@click.option("--student", help="A vision transformer, named in the same way.  [default: the preset's]")
@click.option(
    "--encoder",
    "encoders",
    multiple=True,
    metavar="MODEL",
    help="A further image encoder, also timm:NAME. Repeatable.  [default: the preset's, unless a model is named]",
)
@click.option("--recipe", type=click.Choice(list(RECIPES)), help="[default: default]")
@click.option("--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Change a recipe's value. Repeatable.")
@click.option("--epochs", type=click.IntRange(min=1), help="[default: the recipe's]")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0)
@click.option("--seeds", type=click.IntRange(min=1), default=1, help="Runs, from --seed on, each in a subdirectory.")
@click.option("--save-features", is_flag=True, help="Keep what gcd-analyse needs.")
@click.option("--out", type=click.Path(path_type=Path), default="run", help="The run's directory.")
@click.option("--overwrite", is_flag=True, help="Replace another run in that directory.")
@_export_options
@embedding_options
@version_option
def train_command(
    dataset: str | None,
    root: Path | None,
    novel_share: float | None,
    seeds: int,
    export: Path | None,
    export_mode: ExportMode,
    **options: Any,
) -> None:
    """Find the known and new classes in a partly labelled set of images.

    The sidecar of --dict supplies the data, teacher, prompt and resize mode. Repeat an interrupted command to
    resume it.

    \b
    gcd-train --data photos/
    gcd-train --data manifest.csv --embeddings images.npy
    gcd-train --dict selected.txt --classes 20 --export clusters/
    gcd-train --dataset cub --root data/ --recipe reference --set distillation=none --seeds 3
    """
    if bool(dataset) != bool(root) or (dataset and options["data"]):
        raise click.UsageError("give --dataset with --root, or --data")
    if novel_share is not None and not (dataset or options["data"]):
        raise click.UsageError("--novel-share needs --data or --dataset")
    if export and seeds > 1:
        raise click.UsageError("--export takes one run, not --seeds")
    benchmark = BENCHMARKS[dataset] if dataset else None
    if benchmark:  # applied here too, so that an invalid value is refused before the download
        options["recipe"] = apply_assignments(
            benchmark.get_recipe(options["recipe"] or "default"), options["assignments"]
        )
    options["encoders"] = options["encoders"] or None
    # In Python a string may be a concept, but here it always names a dictionary.
    options["concepts"] = [name if is_dictionary(name) else Path(name) for name in options["concepts"]]

    shard = join_process_group(options["device"])
    if export:
        check_export(
            export, options["data"] or _read_recorded_data(options["selection"], options["encoding"]), options["out"]
        )
    if benchmark and root:
        options["data"] = shard.broadcast_from_rank_zero(lambda: benchmark.load(root))  # it may download
        options["classes"] = options["classes"] or benchmark.n_classes
    if novel_share is not None:
        encoding = options["encoding"] or defaults.ENCODING
        images = (
            options["data"] if benchmark else list_images(options["data"], encoding, image_root=options["image_root"])
        )
        options["data"] = split_classes(images, novel_share)

    first_seed, directory, metrics = options.pop("seed"), options.pop("out"), {}
    for seed in range(first_seed, first_seed + seeds):
        out = directory / f"seed-{seed}" if seeds > 1 else directory
        summary = train(**options, seed=seed, out=out)
        metrics[seed] = summary.metrics
        if shard.rank == 0:
            _print_summary(summary, out)
    if export and shard.rank == 0:
        export_clusters(summary.predictions, export, export_mode)
    if seeds > 1 and "all" in summary.metrics and shard.rank == 0:
        click.echo(f"\n{format_table(summarise_seeds(metrics))}", nl=False)


@click.command(cls=_TrainerCommand, context_settings=CONTEXT_SETTINGS)
@click.argument("run", type=EXISTING_PATH)
@click.argument("data", type=EXISTING_PATH, required=False)
@click.option("--embeddings", type=EXISTING_FILE, help="One row for each image, for a run made with --embeddings.")
@click.option("-o", "--output", type=OUTPUT_FILE, help="The .csv file to write.  [default: standard output]")
@click.option("--student", help="The run's pretrained student model, if it has moved.")
@_export_options
@reading_options
@version_option
def predict_command(
    run: Path, data: Path | None, output: Path | None, export: Path | None, export_mode: ExportMode, **options: Any
) -> None:
    """Label the images of DATA, a directory, a CSV manifest or one image, with the classes of a finished RUN.

    \b
    gcd-predict run new-photos/ -o labels.csv
    gcd-predict run new-photos/ --export sorted/
    gcd-predict run --embeddings new.npy
    """
    if output:
        require_suffix(output, ".csv")
        check_outputs([output], filter(None, [data, options["embeddings"], *(run / name for name in RUN_FILES)]))
    if export:
        check_export(export, data, output)
    rows = predict(run, data, **options)
    if output:
        write_table(output, rows)
    else:
        click.echo(format_table(rows), nl=False)
    if export:
        export_clusters(rows, export, export_mode)


@click.command(cls=_TrainerCommand, context_settings=CONTEXT_SETTINGS)
@click.argument("run", type=EXISTING_PATH)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1; 0 takes a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option(
    "--apply", "corrections", type=EXISTING_FILE, help="Apply this file's labels instead of serving the page."
)
@_export_options
@click.option(
    "--image-root", type=click.Path(exists=True, file_okay=False), help="Where the images are, if they have moved."
)
@click.option("--student", help="The pretrained student model of a run of format 1, if it has moved.")
@click.option("--encoding", default=defaults.ENCODING, help="Of the file of --apply, such as cp1252.")
@version_option
def review_command(
    run: Path,
    port: int,
    no_browser: bool,
    corrections: Path | None,
    export: Path | None,
    export_mode: ExportMode,
    encoding: str,
    **options: Any,
) -> None:
    """Check and correct the labels of a finished RUN in the browser. Every answer is saved in the run at once.

    \b
    gcd-review run
    gcd-review run --apply run/corrections.csv
    gcd-review run --export sorted/
    """
    if export:
        check_export(export)
    learner = ActiveLearner.load(run, **options)
    if not (corrections or export):
        return serve_review(learner, port, opens_browser=not no_browser)
    if corrections:
        change_count = apply_corrections(learner, corrections, encoding)
        click.echo(f"Applied {change_count:,} change{'s' * (change_count != 1)}.")
    summary = learner.save()
    _print_summary(summary, run)
    return export_clusters(summary.predictions, export, export_mode) if export else None


@click.command(cls=_TrainerCommand, context_settings=CONTEXT_SETTINGS)
@click.argument("run", type=EXISTING_PATH)
@version_option
def analyse_command(run: Path) -> None:
    """Print the paper's analyses of a RUN that was trained with --save-features, and draw its map.

    \b
    gcd-analyse run
    """
    for name, values in analyse(run).items():
        click.echo(f"{name}: {', '.join(f'{key} {value:.3g}' for key, value in values.items() if value is not None)}")


def _read_recorded_data(selection: Path | None, encoding: str | None) -> Path | None:
    images = read_selection_origin(selection, encoding).images
    return Path(images) if images else None


def _print_summary(summary: RunSummary, out: Path) -> None:
    sizes = Counter(row["name"] for row in summary.predictions if row["name"] and not row["known"])
    largest = "; ".join(f"{name} ({size:,})" for name, size in sizes.most_common(_PRINTED_CLUSTER_COUNT))
    click.echo(f"{len(sizes):,} new cluster{'s' * (len(sizes) != 1)}{'. Largest: ' if sizes else ''}{largest}")
    click.echo(f"Wrote {len(summary.predictions):,} predictions to {out / PREDICTIONS}. Open {out / REPORT}")
    click.echo(f"To check and correct them: gcd-review {shlex.quote(str(out))}")
    if "all" in summary.metrics:
        known_held = summary.metrics["known_held"]["all"]
        click.echo(f"{format_scores(summary.metrics)}  ({known_held:.1f} with known classes held to their labels)")
