"""The `conceptfilter` command group and its `cache` command."""

__lazy_modules__ = ["conceptfilter.runtime.cache"]

import click

from conceptfilter.cli.command import CONTEXT_SETTINGS, Command
from conceptfilter.cli.embedding import embed_command, similarities_command
from conceptfilter.cli.options import version_option
from conceptfilter.cli.selection import select_command, sweep_command
from conceptfilter.runtime.cache import get_cache_directory, list_cache_files


@click.command(cls=Command)
@click.option("--clear", is_flag=True, help="Delete it; everything in it can be computed again.")
def cache_command(clear: bool) -> None:
    """Show the cache's size, or clear it. The variable CONCEPTFILTER_CACHE moves it."""
    click.echo(get_cache_directory())
    for path in list_cache_files():
        click.echo(f"{path.stat().st_size / 1e6:10,.1f} MB  {path.stem}{', deleted' if clear else ''}")
        if clear:
            path.unlink()


@click.group(
    commands=[cache_command, embed_command, select_command, similarities_command, sweep_command],
    context_settings=CONTEXT_SETTINGS,
)
@version_option
def main() -> None:
    """Cut a large concept dictionary down to what describes your images.

    \b
    conceptfilter select --images photos/
    conceptfilter similarities --images photos/ --concepts words.txt -o sims.npy
    conceptfilter select --sims sims.npy --plot selection.png
    """
