"""Concept dictionaries: built in, WordNet's, or the user's own."""

__lazy_modules__ = ["timm.data"]

import os
from collections.abc import Iterable
from pathlib import Path

from timm.data import ImageNetInfo

from conceptfilter import defaults
from conceptfilter.errors import InputError
from conceptfilter.io.tables import detect_delimiter, find_table, parse_rows, pick_cells, read_text, require_single_line
from conceptfilter.names import deduplicate_names, normalise_name

Dictionary = str | os.PathLike[str]

_HEADINGS = ("concept", "concepts", "classname", "classnames", "displayname")
# These are also valid concepts, so in a single column they count as a header only on the first line.
_AMBIGUOUS_HEADINGS = ("name", "names", "label", "labels", "class", "tag", "tags", "word", "words")
_UNSUPPORTED_SUFFIXES = (".json", ".xlsx", ".xls", ".ods")
_WORDNET_DIRECTORIES = ("/usr/share/wordnet", "/usr/local/WordNet-3.0/dict")


def load_dictionary(*sources: Dictionary, encoding: str = defaults.ENCODING) -> list[str]:
    """Merge dictionaries in order, keeping the first of concepts that differ only in case or spacing.

    A source is a `.txt` or `.csv` file, a WordNet `dict` directory, "wordnet" or "imagenet21k" (the default).
    """
    return deduplicate_names(
        name for source in sources or [defaults.DICTIONARY] for name in read_concepts(source, encoding)
    )


def is_dictionary(source: Dictionary, check_files: bool = True) -> bool:
    """Tell whether `source` names a dictionary, and is not itself a concept."""
    if not isinstance(source, str) or source in ("imagenet21k", "wordnet"):
        return True
    has_suffix = Path(source).suffix.lower() in {".txt", ".csv", ".tsv", *_UNSUPPORTED_SUFFIXES}
    return has_suffix or (check_files and (os.path.isfile(source) or bool(_find_wordnet_files([Path(source)]))))


def read_concepts(source: Dictionary, encoding: str = defaults.ENCODING) -> list[str]:
    """Read one dictionary. A file keeps its duplicates, so that its lines can name a matrix's columns."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a dictionary must be a path or a name, got a {type(source).__name__}")
    path = Path(source)
    if source == "imagenet21k":
        return deduplicate_names(_read_imagenet_lemmas())
    if source == "wordnet" or path.is_dir():
        return deduplicate_names(_read_wordnet_lemmas([path] if path.is_dir() else _list_wordnet_directories()))
    if not path.exists():
        raise InputError(f"the dictionary {source} is neither a file nor one of: imagenet21k, wordnet")
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: save the dictionary as .txt, one concept on each line, or as .csv")
    text = read_text(path, encoding)
    cells = _read_concept_column(path, text) if path.suffix.lower() in {".csv", ".tsv"} else text.split("\n")
    if concepts := [concept for cell in cells if (concept := normalise_name(cell))]:
        return concepts
    raise InputError(f"{path} holds no concepts")


def _read_concept_column(path: Path, text: str) -> list[str]:
    headings = _HEADINGS + _AMBIGUOUS_HEADINGS
    table = find_table(path, text, lambda keys: not set(keys).isdisjoint(headings if len(keys) > 1 else _HEADINGS))
    if table is None:
        delimiter, _ = detect_delimiter(path, text, lambda row: len(row.cells)) or (",", 0)
        widths = [len(row.cells) for row in parse_rows(path, text, delimiter)]
        if 2 * sum(width > 1 for width in widths) > len(widths):
            raise InputError(f"{path} has several columns; give the one with the concepts the header 'concept'")
        rows = list(parse_rows(path, text, ","))
        first, *others = [row.cells[0].strip().casefold() for row in rows] or [""]
        is_pandas_header = first == "0" and "1" not in others  # that of a Series without a name
        rows = rows[1:] if first in _AMBIGUOUS_HEADINGS or is_pandas_header else rows
    else:
        keys, rows = table
        if len(keys) > 1:
            heading = next(heading for heading in headings if heading in keys)
            return [pick_cells(path, keys, row, [heading])[0] for row in rows]
    # In a single column, a comma is part of the concept.
    return [require_single_line(path, row, ", ".join(row.cells)) for row in rows]


def _read_imagenet_lemmas() -> Iterable[str]:
    return (lemmas.partition(",")[0] for lemmas in ImageNetInfo("imagenet-22k").label_descriptions())


def _list_wordnet_directories() -> list[Path]:
    return [Path(directory) for directory in (os.environ.get("WNSEARCHDIR"), *_WORDNET_DIRECTORIES) if directory]


def _find_wordnet_files(directories: list[Path]) -> list[Path]:
    paths = (directory / name for directory in directories for name in ("data.noun", "dict/data.noun"))
    return list(filter(os.path.exists, paths))


def _read_wordnet_lemmas(directories: list[Path]) -> Iterable[str]:
    files = _find_wordnet_files(directories)
    if not files:
        raise InputError(f"no data.noun in {' or '.join(map(str, directories))}: name WordNet's `dict` directory")
    # The licence at the top is indented. A synset's fifth field is its first lemma.
    synsets = (line.split(" ", 5) for line in read_text(files[0], "utf-8").split("\n") if line[:1].isdigit())
    return (fields[4].replace("_", " ") for fields in synsets if len(fields) > 4)
