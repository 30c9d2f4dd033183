"""Matrices from files, never through pickle."""

__lazy_modules__ = ["torch"]

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from conceptfilter.errors import InputError
from conceptfilter.io.tables import Row, detect_delimiter, parse_rows, read_text
from conceptfilter.names import normalise_name


class NamedMatrix(NamedTuple):
    values: np.ndarray
    column_names: list[str] | None = None
    row_names: list[str] | None = None


def read_matrix(path: Path, encoding: str) -> NamedMatrix:
    """Read a matrix, memory-mapped if it is a `.npy`. Only a CSV file has names."""
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    suffix = path.suffix.lower()
    if suffix in {".csv", ".tsv"}:
        return _read_csv(path, read_text(path, encoding))
    if suffix not in {".npy", ".npz", ".pt", ".pth", ".safetensors"}:
        raise InputError(f"{path}: a matrix must be .npy, .npz, .safetensors, .pt or .csv")
    matrix = _read_numpy(path) if suffix in {".npy", ".npz"} else _read_torch(path)
    if not isinstance(matrix, np.ndarray):
        raise InputError(f"{path} holds a {type(matrix).__name__}, not a matrix")
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "fiu":
        raise InputError(f"{path} must hold a matrix of real numbers, not {matrix.dtype} of shape {matrix.shape}")
    return NamedMatrix(matrix)


def _read_numpy(path: Path) -> Any:
    with _translate_decoding_errors(path):
        return _get_single_array(path, np.load(path, mmap_mode="r"))


def _read_torch(path: Path) -> Any:
    with _translate_decoding_errors(path):
        content = torch.load(path, map_location="cpu", weights_only=True)  # reads .safetensors too
        tensor = _get_single_array(path, content)
    if not isinstance(tensor, torch.Tensor):
        return tensor
    # numpy lacks most of torch's float types below 32 bits.
    return (tensor.float() if tensor.itemsize < 4 else tensor).detach().to_dense().numpy()


@contextmanager
def _translate_decoding_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError, PermissionError, MemoryError:
        raise
    except Exception as error:  # each format has its own exception types
        raise InputError(f"{path} is truncated, damaged or pickled: save a plain array of numbers") from error


def _get_single_array(path: Path, content: Any) -> Any:
    if not isinstance(content, Mapping):
        return content
    if len(content) != 1:
        raise InputError(f"{path} holds {len(content)} arrays ({', '.join(map(str, content))}): save the matrix alone")
    return next(iter(content.values()))


def _read_csv(path: Path, text: str) -> NamedMatrix:
    # Under a wrong delimiter, decimal commas give more cells, but those are not all numbers.
    detected = detect_delimiter(path, text, lambda row: sum(1 if _is_number(cell) else -1 for cell in row.cells[:50]))
    delimiter, _ = detected or (",", 0)
    rows = list(parse_rows(path, text, delimiter))
    width = max((len(row.cells) for row in islice(rows, 10)), default=0)
    start = next((i for i, row in enumerate(rows) if len(row.cells) == width), 0)
    if any(_is_number(row.cells[-1]) for row in rows[:start]):
        raise InputError(f"{path}, line {rows[start].line}: more cells than in the rows above")
    if len(rows) - start < 2 or (start and all(map(_is_number, rows[start].cells[1:]))):
        raise InputError(f"{path} needs a header with a name for each column, then a row of numbers for each image")

    header = rows[start].cells
    is_data = all(map(_is_number, header)) and not all(cell.strip().isdigit() for cell in header)
    body = rows[start + (not is_data) :]
    skip = int(not header[0].strip() or _starts_with_row_names(body))
    if width == skip:
        raise InputError(f"{path} needs a column of numbers for each concept, separated by commas, semicolons or tabs")
    matrix = np.array([_parse_numbers(path, row, skip, width) for row in body])
    names = [normalise_name(name) for name in [header[0].removeprefix("# "), *header[1:]][skip:]]  # np.savetxt's prefix
    if "" in names:
        raise InputError(f"{path}, line {rows[start].line}: column {skip + names.index('') + 1} has no name")
    row_names = [row.cells[0].strip() for row in body] if skip and not _is_number(body[0].cells[0]) else None
    return NamedMatrix(matrix, None if is_data or all(map(str.isdecimal, names)) else names, row_names)


def _starts_with_row_names(rows: list[Row]) -> bool:
    """Tell whether the first column is text, or distinct whole numbers beside fractions."""
    first_cells = [row.cells[0].strip() for row in rows]
    numbered = all(map(str.isdecimal, first_cells)) and len(set(first_cells)) == len(first_cells)
    return not any(map(_is_number, first_cells)) or (numbered and not all(map(str.isdecimal, rows[0].cells)))


def _parse_numbers(path: Path, row: Row, skip: int, width: int) -> np.ndarray:
    if len(row.cells) != width:
        raise InputError(f"{path}, line {row.line}: {len(row.cells)} cells where the header has {width}")
    try:
        return np.array([_parse_number(cell) for cell in row.cells[skip:]])
    except ValueError as error:
        cell = next(cell for cell in row.cells[skip:] if not _is_number(cell))
        raise InputError(f"{path}, line {row.line}: {cell!r} is not a plain number") from error


def _parse_number(cell: str) -> float:
    """Similarities are never in the thousands, so a comma is a decimal comma."""
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _is_number(cell: str) -> bool:
    try:
        _parse_number(cell)
    except ValueError:
        return False
    return True
