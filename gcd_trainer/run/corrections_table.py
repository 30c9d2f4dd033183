"""The format of `corrections.csv`. A checksum in each row tells the user's edits from the cells that the run wrote."""

import re
import zlib
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from conceptfilter import ImageList, defaults
from conceptfilter.io import casefold_name, find_table, pick_cells, read_text
from conceptfilter.runtime import log
from gcd_trainer.cluster.queries import select_queries
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.run import documents
from gcd_trainer.run.tables import JUNK, LABELLED, PREDICTED

_QUERY_COUNT = 200  # rows that are chosen to complement each other; the rest follow by doubt
_HEAD_LINE_COUNT = 10  # the header and some rows, also below a title
_CHECKSUM = re.compile(r"\b[lpj][0-9a-f]{8}\b")
_DECIMAL = re.compile(r"\d+([.,]\d+)?(e[+-]?\d+)?", re.IGNORECASE)
_MONTH = "(jan|feb|mar|march|apr|april|may|june?|july?|aug|sept?|oct|nov|dec)"
_NUMERIC_DATE = r"\d+[-/]\d+|\d+([-/.]\d+){2}"
_DATE = re.compile(rf"{_NUMERIC_DATE}|(\d+[-/. ]+)?{_MONTH}[-/. ]*\d+|\d+[-/. ]+{_MONTH}", re.IGNORECASE)


class Checksum(NamedTuple):
    """What a run wrote in a row. The leading letter stops a spreadsheet from reading a number."""

    status_initial: str = ""
    name_hash: str = ""

    @classmethod
    def compute(cls, status: str, name: str) -> Self:
        return cls(status[0], _hash_name(name))

    @classmethod
    def parse(cls, cell: str) -> Self | None:
        return cls(match[0][0], match[0][1:]) if (match := _CHECKSUM.fullmatch(cell.lower())) else None

    def __str__(self) -> str:
        return self.status_initial + self.name_hash

    def has_status(self, status: str) -> bool:
        return self.status_initial == status[0]

    def has_name(self, name: str) -> bool:
        return self.name_hash == _hash_name(name)


class Cells(NamedTuple):
    label: str = ""
    suggestion: str = ""
    status: str = ""
    checksum: Checksum = Checksum()

    @property
    def was_labelled(self) -> bool:
        return self.checksum.has_status(LABELLED)

    @property
    def edited_status(self) -> str | None:
        return self.status if self.status and not self.checksum.has_status(self.status) else None


def build_correction_rows(
    images: ImageList, result: ClusteringResult, predictions: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return a manifest of the labels so far, for the user to extend. The rows most worth answering come first."""
    is_unconfirmed = (result.labels < 0) & (result.clusters >= 0)
    queries = select_queries(result.model, result.clusters, is_unconfirmed, _QUERY_COUNT).tolist()
    has_truth = any(images.truth)
    return [
        {
            "path": (prediction := predictions[row])["path"],
            "label": prediction["name"] if prediction["status"] == LABELLED else None,
            "suggestion": prediction["name"],
            **{key: prediction[key] for key in ("confidence", "cluster", "status")},
            "checksum": str(Checksum.compute(prediction["status"], prediction["name"])),
        }
        | ({"truth": images.truth[row]} if has_truth else {})
        for row in dict.fromkeys([*queries, *np.lexsort((result.confidence, ~is_unconfirmed)).tolist()])
    ]


def is_corrections_file(images: ImageList) -> bool:
    """Tell whether `images` were listed by a run's `corrections.csv`, or by a copy under another name."""
    path = Path(images.source or "")
    if not path.is_file():
        return False
    if path.name == documents.CORRECTIONS and path.with_name(documents.CONFIG).exists():
        return True
    with path.open(encoding=images.encoding, errors="replace") as file:
        lines = [line.casefold() for line in islice(file, _HEAD_LINE_COUNT)]
    words = next((set(re.findall(r"\w+", line)) for line in lines if "path" in line), set())
    has_checksums = "checksum" in words and any(map(_CHECKSUM.search, lines))
    return has_checksums or words >= {"suggestion", "cluster", "status"}


def read_cells(manifest: ImageList, class_names: Iterable[str]) -> list[Cells]:
    """Return the cells of each image, which are empty in a manifest that is not a corrections file."""
    path, empty_cells = Path(manifest.source or ""), [Cells()] * len(manifest)
    if not is_corrections_file(manifest):
        return empty_cells
    text = read_text(path, manifest.encoding or defaults.ENCODING, errors="surrogateescape")
    keys, rows = find_table(path, text, lambda keys: "path" in keys) or ([], [])
    cells = {}
    for row in rows:
        name, label, suggestion, status, checksum_cell = pick_cells(path, keys, row, ["path", *Cells._fields])
        status = status.casefold()
        # Without a checksum, the suggestion counts as unedited. The run writes junk without a suggestion.
        written_status = PREDICTED if not status or (status == JUNK and suggestion) else status
        checksum = Checksum.parse(checksum_cell) or Checksum.compute(written_status, suggestion)
        cells[name] = Cells(label, suggestion, status, checksum)
    return _restore_names(list(cells.values()), class_names) if len(cells) == len(manifest) else empty_cells


def _restore_names(table: list[Cells], class_names: Iterable[str]) -> list[Cells]:
    """Undo a spreadsheet's conversions of the names that the run wrote, which would count as renames."""
    names = {_hash_name(name): name for name in class_names}
    conversions = {}

    def restore_name(cell: str, checksum: Checksum) -> str:
        name = names.get(checksum.name_hash, "")
        if checksum.has_name(cell) or not _is_conversion(name, cell):
            return cell
        conversions[cell] = name
        return name

    table = [
        cells._replace(
            label=restore_name(cells.label, cells.checksum) if cells.was_labelled else cells.label,
            suggestion=restore_name(cells.suggestion, cells.checksum),
        )
        for cells in table
    ]
    for cell, name in conversions.items():
        log.warning(f"Read {cell!r} as a spreadsheet's conversion of {name!r}, and not as an edit.")
    return table


def _is_conversion(name: str, cell: str) -> bool:
    """Tell whether `cell` is the number `name` in another format, or both are dates in different formats."""
    if _DECIMAL.fullmatch(name):
        return bool(_DECIMAL.fullmatch(cell)) and float(name.replace(",", ".")) == float(cell.replace(",", "."))
    formats = {re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", text)) for text in (name, cell)}
    return bool(_DATE.fullmatch(name) and _DATE.fullmatch(cell)) and len(formats) > 1


@lru_cache(2**16)
def _hash_name(name: str) -> str:
    return f"{zlib.crc32(normalise_cell(name).encode(errors='replace')):08x}"


def normalise_cell(name: str) -> str:
    """A spreadsheet drops the leading zeros of a whole number, and pandas may append ".0"."""
    return str(int(match[1])) if (match := re.fullmatch(r"(\d+)(?:[.,]0+)?", name)) else casefold_name(name)
