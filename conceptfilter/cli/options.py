"""Options that several commands have."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from conceptfilter import defaults

EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


def combine_options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Join option decorators into one that keeps their order."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


version_option = click.version_option(package_name="conceptfilter")
reading_options = combine_options(
    click.option("--device", help="Such as cpu, cuda or mps.  [default: the fastest present]"),
    click.option(
        "--image-root",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Where a manifest's images are, if not where it says.",
    ),
    click.option("--encoding", help="Of the text files you name, such as cp1252.  [default: utf-8]"),
)
embedding_options = combine_options(
    click.option(
        "--concepts",
        multiple=True,
        metavar="FILE|NAME",
        help=f"A .txt or .csv dictionary, WordNet's dict directory, 'wordnet' or '{defaults.DICTIONARY}' (the "
        "default). Repeat to merge several.",
    ),
    click.option("--prompt", help=f"Template in which {{}} stands for the concept.  [default: {defaults.PROMPT}]"),
    click.option(
        "--resize",
        type=click.Choice(get_args(defaults.Resize)),
        help="How an image becomes a square.  [default: the model's own]",
    ),
    reading_options,
)
image_options = combine_options(
    click.option("--images", type=EXISTING_PATH, help="A directory of images, or a CSV manifest path,label."),
    click.option("--model", help=f"ARCH:PRETRAINED, hf-hub:REPO or local-dir:DIR.  [default: {defaults.TEACHER}]"),
    embedding_options,
)
