"""The commands that write matrices."""

__lazy_modules__ = ["conceptfilter.io.outputs", "conceptfilter.cli.inputs"]

from pathlib import Path
from typing import Any

import click

from conceptfilter.cli.command import Command
from conceptfilter.cli.inputs import Inputs
from conceptfilter.cli.options import OUTPUT_FILE, image_options
from conceptfilter.io.outputs import require_suffix


@click.command(cls=Command)
@image_options
@click.option("-o", "--output", type=OUTPUT_FILE, default="sims.npy", help="The .npy file to write.")
def similarities_command(output: Path, **options: Any) -> None:
    """Write the cosine of every image with every concept.

    \b
    conceptfilter similarities --images photos/ --concepts words.txt -o sims.npy
    """
    inputs = Inputs(**options)
    if not inputs.images:
        raise click.UsageError("give --images")
    require_suffix(output, ".npy")
    inputs.check_output_paths(output)
    result = inputs.get_similarities()
    result.save(output)
    click.echo(f"Wrote {len(result.matrix):,} images x {result.matrix.shape[1]:,} concepts to {output}")


@click.command(cls=Command)
@image_options
@click.option("-o", "--output", type=OUTPUT_FILE, required=True, help="The .npy file to write.")
def embed_command(output: Path, **options: Any) -> None:
    """Write unit embeddings of images or of concepts; the sidecar names the rows.

    \b
    conceptfilter embed --images photos/ -o images.npy
    conceptfilter embed --concepts words.txt -o words.npy
    """
    inputs = Inputs(**options)
    require_suffix(output, ".npy")
    inputs.check_output_paths(output)
    result = inputs.compute_embeddings()
    result.save(output)
    click.echo(f"Wrote {len(result.vectors):,} {result.about.kind} to {output}")
