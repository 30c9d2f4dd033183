"""Messages and progress bars, all on stderr."""

__lazy_modules__ = ["tqdm.auto"]

import logging
import sys
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("conceptfilter")


def create_progress_bar(description: str, total: int, unit: str, initial: int = 0) -> tqdm[Any]:
    """Return a progress bar that appears after one second, and redraws rarely if stderr is not a terminal."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=1,
        mininterval=0.2 if is_terminal else 30,
        maxinterval=60,
        disable=log.level >= logging.WARNING,
    )
