"""The commands that fit the selector."""

__lazy_modules__ = [
    "conceptfilter.io.outputs",
    "conceptfilter.cli.inputs",
    "conceptfilter.explanations",
    "conceptfilter.filtering",
    "conceptfilter.io.selections",
    "conceptfilter.io.tables",
    "conceptfilter.plots",
    "conceptfilter.similarities",
]

from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, get_args

import click

from conceptfilter import defaults
from conceptfilter.cli.command import Command
from conceptfilter.cli.inputs import Inputs, is_concept_file
from conceptfilter.cli.options import EXISTING_FILE, EXISTING_PATH, OUTPUT_FILE, combine_options, image_options
from conceptfilter.explanations import ConceptExplainer
from conceptfilter.filtering import BaseSelector
from conceptfilter.io.outputs import check_outputs, require_suffix
from conceptfilter.io.selections import save_selection
from conceptfilter.io.tables import format_table, write_table
from conceptfilter.plots import save_overview, save_top_images
from conceptfilter.similarities import Similarities

_PRINTED_CONCEPT_COUNT = 10

fitting_options = combine_options(
    click.option("--sims", type=EXISTING_FILE, help="Images x concepts: .npy, .npz, .safetensors, .pt or .csv."),
    click.option("--image-embeddings", type=EXISTING_FILE, help="One row an image."),
    click.option("--text-embeddings", type=EXISTING_FILE, help="One row a concept."),
    image_options,
    click.option("--rows", metavar="labelled|FILE", help="Fit on the labelled images, row indices from 0, or a mask."),
    click.option("--keep", multiple=True, metavar="CONCEPT|FILE", help="Select it whatever its score. Repeatable."),
    click.option("--exclude", multiple=True, metavar="CONCEPT|FILE", help="Treat it as absent. Repeatable."),
    click.option(
        "--exclude-similar", type=float, help="Also exclude concepts with this text cosine to those, as 0.85."
    ),
    click.option("--max-concepts", type=int, help="Select at most this many."),
    click.option("--solver", type=click.Choice(get_args(defaults.Solver)), default="auto"),
    click.option("--scale", type=click.Choice(get_args(defaults.Scale)), default="auto", help="What --sims holds."),
    click.option("--temperature", default=defaults.TEMPERATURE, help="What cosines are divided by."),
    click.option("--seed", "random_state", type=click.IntRange(min=0), default=0),
)


@click.command(cls=Command)
@fitting_options
@click.option("--beta-e", default=defaults.BETA_E, help="Fraction of the variance that the components must reach.")
@click.option("--beta-c", default=defaults.BETA_C, help="Fraction of the score that the concepts must reach.")
@click.option("--n-concepts", type=int, help="Select exactly this many.")
@click.option(
    "--method", type=click.Choice(get_args(defaults.Method)), default="spectral", help="diverse avoids synonyms."
)
@click.option("--labels", type=EXISTING_PATH, help="A manifest or directory, for diverse.  [default: --images]")
@click.option("-o", "--output", type=OUTPUT_FILE, default="selected.txt", help="The .txt file to write.")
@click.option("--table", type=OUTPUT_FILE, help="Also write every concept's rank and score to this .csv file.")
@click.option("--plot", type=OUTPUT_FILE, help="Also draw the spectrum and the best concepts: .png, .svg or .pdf.")
@click.option("--components", type=click.IntRange(min=0), default=0, help="Show this many components' concepts.")
@click.option("--examples", type=OUTPUT_FILE, help="Also draw the best concepts' top images: .png, .svg or .pdf.")
@click.option(
    "--stability", type=click.IntRange(min=1), help="Add to --table each concept's frequency in N half-samples."
)
def select_command(
    output: Path,
    table: Path | None,
    plot: Path | None,
    components: int,
    examples: Path | None,
    stability: int | None,
    **options: Any,
) -> None:
    """Select the concepts that describe the images, and write them best first.

    \b
    conceptfilter select --images photos/
    conceptfilter select --sims sims.npy --exclude bird --table ranking.csv
    conceptfilter select --sims sims.npy --n-concepts 20 --method diverse --examples examples.png
    conceptfilter select --image-embeddings images.npy --text-embeddings words.npy
    """
    require_suffix(output, ".txt")
    if table:
        require_suffix(table, ".csv")
    elif stability:
        raise click.UsageError("--stability needs --table")
    if options["labels"] and options["method"] != "diverse":
        raise click.UsageError("--labels needs --method diverse")
    for picture in filter(None, [plot, examples]):
        require_suffix(picture, ".png", ".svg", ".pdf")
        import_module("matplotlib")  # if it is missing, fail before the fit
    inputs = _pop_inputs(options)
    selector, similarities, fit_arguments = _fit_selector(inputs, options, outputs=[output, table, plot, examples])
    if examples:
        save_top_images(examples, ConceptExplainer(selector, similarities.matrix), inputs.locate_images(similarities))
    save_selection(output, selector, similarities.about.origin)
    if table:
        ranking = selector.ranking()
        if stability:
            frequency = selector.compute_selection_frequency(
                similarities.matrix, **fit_arguments, n_subsamples=stability
            )
            ranking = [row | {"frequency": float(frequency[row["column"]])} for row in ranking]
        write_table(table, ranking)
    if plot:
        save_overview(plot, selector)

    selected = selector.selected_
    click.echo(
        f"Kept {len(selected):,} of {selector.n_features_in_:,} concepts from {selector.n_components_:,} components"
    )
    click.echo(f"Best: {'; '.join(map(selector.get_concept_name, selected[:_PRINTED_CONCEPT_COUNT]))}")
    for index, leading_concepts in enumerate(selector.leading_concepts(components), start=1):
        click.echo(f"Component {index}: {'; '.join(f'{name} {weight:+.2f}' for name, weight in leading_concepts)}")
    click.echo(f"Wrote {', '.join(str(path) for path in (output, table, plot, examples) if path)}")


def _parse_numbers(_context: click.Context, _option: click.Parameter, text: str) -> list[float]:
    return [click.FLOAT(number) for number in text.split(",")]


@click.command(cls=Command)
@fitting_options
@click.option("--beta-e", default="0.8,0.9,0.95,0.99", callback=_parse_numbers, help="Values to try.")
@click.option("--beta-c", default="0.9,0.95,0.99,0.999", callback=_parse_numbers, help="Values to try.")
def sweep_command(beta_e: list[float], beta_c: list[float], **options: Any) -> None:
    """Print, as CSV, how many concepts each pair of thresholds keeps. Solves once.

    \b
    conceptfilter sweep --sims sims.npy --beta-e 0.9,0.95 --beta-c 0.95,0.99
    """
    inputs = _pop_inputs(options)
    selector, *_ = _fit_selector(inputs, options | {"beta_e": max(beta_e), "beta_c": max(beta_c)}, outputs=[])
    click.echo(format_table(selector.sweep(beta_e, beta_c)), nl=False)


def _pop_inputs(options: dict[str, Any]) -> Inputs:
    return Inputs(**{field.name: options.pop(field.name, None) for field in fields(Inputs)})


def _fit_selector(
    inputs: Inputs, options: dict[str, Any], outputs: list[Path | None]
) -> tuple[BaseSelector, Similarities, dict[str, Any]]:
    """Return the fitted selector, its matrix, and the other arguments of its `fit`."""
    keep, exclude = (inputs.read_concept_names(options[name]) for name in ("keep", "exclude"))
    parameters: dict[str, Any] = options | {"keep": keep, "exclude": exclude}
    selector = BaseSelector(**parameters)
    selector.check_parameters()
    inputs.require_one_matrix()
    inputs.check_output_paths(*outputs, other_inputs=filter(is_concept_file, [*options["keep"], *options["exclude"]]))
    rows = inputs.read_rows()
    # A class name that the dictionary lacks still needs an embedding, to find its paraphrases.
    similarities = inputs.get_similarities(extra_concepts=keep + exclude if selector.exclude_similar else keep)
    _check_recorded_files(similarities, [path for path in outputs if path and path.exists()])
    labels = inputs.read_labels(similarities) if selector.method == "diverse" else None
    arguments = {"y": labels, "rows": similarities.resolve_rows(rows)}
    return similarities.select(selector, **arguments), similarities, arguments


def _check_recorded_files(similarities: Similarities, outputs: list[Path]) -> None:
    """Refuse `outputs` that are the manifest or an image of a matrix. Names are compared first, for a million paths."""
    about, names = similarities.about, tuple(path.resolve().name.lower() for path in outputs)
    paths = [about.origin.images or "", *(about.rows.paths if about.rows else ())]
    check_outputs(outputs, [Path(path) for path in paths if path.lower().endswith(names)])
