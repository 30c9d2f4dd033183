"""Concept names and labels, which are equal up to case, spacing and Unicode form."""

import os
import unicodedata
from collections.abc import Iterable

from conceptfilter.errors import InputError

_IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .gif .tif .tiff .bmp .avif .heic .heif .hif .ppm .pgm .jp2".split()  # noqa: SIM905
)
_MISSING_LABELS = {"", "unlabeled", "unlabelled", "-1", "\N{MINUS SIGN}1", "-1.0", "<na>", "#n/a"}


def normalise_name(name: str) -> str:
    """Apply NFC and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def casefold_name(name: str) -> str:
    return normalise_name(name).casefold()


def map_first_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each case-folded name to its first spelling, in order."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(casefold_name(name), normalise_name(name))
    return spellings


def deduplicate_names(names: Iterable[str]) -> list[str]:
    return list(map_first_spellings(names).values())


def is_missing_label(label: str) -> bool:
    return casefold_name(label) in _MISSING_LABELS


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES


def require_concept_list(concepts: object) -> None:
    """A string is iterable too, and would give a concept for each character."""
    if isinstance(concepts, str | os.PathLike):
        raise InputError(f"concepts must be a list of names, got {concepts!r}; load_dictionary reads one from a file")
