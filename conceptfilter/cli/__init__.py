"""The `conceptfilter` command, and the parts that other commands reuse. `--help` imports no numerical library."""

from conceptfilter.cli.command import CONTEXT_SETTINGS, Command
from conceptfilter.cli.group import main
from conceptfilter.cli.options import (
    EXISTING_FILE,
    EXISTING_PATH,
    OUTPUT_FILE,
    combine_options,
    embedding_options,
    reading_options,
    version_option,
)

__all__ = [
    "CONTEXT_SETTINGS",
    "EXISTING_FILE",
    "EXISTING_PATH",
    "OUTPUT_FILE",
    "Command",
    "combine_options",
    "embedding_options",
    "main",
    "reading_options",
    "version_option",
]
