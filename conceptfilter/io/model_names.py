"""The parts of a model's name, such as `timm:local-dir:~/dino@168px`. Reading them needs no torch."""

import re
from pathlib import Path

TIMM_PREFIX = "timm:"


def split_image_size(name: str) -> tuple[str, int | None]:
    """Split off a suffix such as `@160px`, which sets the side of the input images."""
    match = re.fullmatch(r"(.+)@(\d+)px", name)
    return (match[1], int(match[2])) if match else (name, None)


def get_local_directory(name: str) -> Path | None:
    """Return the absolute directory of a `local-dir:` name, or None for any other name."""
    scheme, _, location = split_image_size(name)[0].removeprefix(TIMM_PREFIX).partition(":")
    return Path(location).expanduser().resolve() if scheme == "local-dir" else None
