"""Where an image's pixels are: in a file or in memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conceptfilter.errors import InputError

MAX_PIXELS = 250_000_000


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    """`pixels` is uint8, of shape (height, width) or (height, width, 3 or 4). `name` replaces the path in outputs."""

    name: str
    pixels: np.ndarray

    def __str__(self) -> str:
        return self.name


type ImageSource = Path | InMemoryImage


def check_pixel_count(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise InputError(f"more than {MAX_PIXELS:,} pixels")
