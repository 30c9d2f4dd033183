"""From concept names, indices and masks to positions in the matrix."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from conceptfilter.errors import InputError
from conceptfilter.names import casefold_name, is_image_name, is_missing_label, require_concept_list
from conceptfilter.spectral.arrays import as_array, to_float64

_PANDAS_SUFFIX = re.compile(r"\.\d+$")  # `read_csv` renames a repeated header to "name.1"


def find_columns(requested: Any, names: np.ndarray | None, excluded: np.ndarray, parameter: str) -> np.ndarray:
    """Return a mask of the `requested` columns: a mask, indices, or names in any case and spacing."""
    mask, items = np.zeros_like(excluded), _flatten_items(requested)
    if not any(isinstance(item, str) for item in items):
        items = _resolve_indices(items, len(mask), parameter).tolist()
    positions: dict[str, list[int]] = {}
    for column, name in enumerate(names if names is not None and items else ()):
        positions.setdefault(casefold_name(name), []).append(column)
    absent = []
    for item in items:
        if isinstance(item, str) and casefold_name(item) in positions:
            columns = positions[casefold_name(item)]
        elif str(item).isdecimal() and int(item) < len(mask) and (names is None or not isinstance(item, str)):
            columns = [int(item)]
        else:
            absent.append(repr(item))
            continue
        if excluded[columns].all():
            raise InputError(f"{item!r} is both kept and excluded, or its column duplicates an earlier one")
        mask[columns] = True
    if absent:
        verb = "is" if len(absent) == 1 else "are"
        unnamed = ", which have no names" if names is None else ""
        raise InputError(f"{parameter}: {', '.join(absent)} {verb} not among the {len(mask):,} concepts{unnamed}")
    return mask & ~excluded


def find_rows(rows: Any, row_count: int) -> np.ndarray:
    """Return the row indices that a mask or a list of indices selects; all of them for None."""
    if rows is None:
        return np.arange(row_count)
    indices = _resolve_indices(_flatten_items(rows), row_count, "rows")
    if len(np.unique(indices)) < len(indices):
        raise InputError(f"rows contains the duplicate index {np.bincount(indices).argmax()}; pass unique indices")
    return indices


def encode_classes(y: Any, row_count: int) -> tuple[list[Any], np.ndarray]:
    """Return the distinct labels of `y`, and each row's index among them: -1 for None, NaN, -1 or "", or no `y`."""
    labels = [None] * row_count if y is None else _flatten_items(np.asarray(y, object))
    if len(labels) != row_count:
        raise InputError(f"y has {len(labels):,} labels for {row_count:,} images")
    values = (label for label in dict.fromkeys(labels) if (label == label) is True and label not in (None, -1))
    classes = [label for label in values if not is_missing_label(str(label))]
    indices = {label: index for index, label in enumerate(classes)}
    return classes, np.array([indices.get(label, -1) for label in labels])


def parse_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    weights = np.ones(row_count) if sample_weight is None else to_float64(as_array(sample_weight))
    if weights.shape != (row_count,):
        raise InputError(f"sample_weight must have shape ({row_count},), got {weights.shape}")
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError("sample_weight must be finite and non-negative, with at least one non-zero weight")
    return weights


def find_duplicate_columns(matrix: Any, names: np.ndarray | None) -> list[int]:
    """Return the columns that repeat an earlier one's name and values. Homonyms have different values, and stay."""
    first_columns: dict[str, int] = {}
    repeats = []
    for column, name in enumerate(() if names is None else map(casefold_name, names)):
        first = first_columns.get(_PANDAS_SUFFIX.sub("", name), first_columns.setdefault(name, column))
        if first != column:
            repeats.append((first, column))
    if not repeats:
        return []
    sample = to_float64(matrix[:: 1 + len(matrix) // 64])
    return [b for a, b in repeats if np.abs(sample[:, a] - sample[:, b]).max() <= 0.02 * np.ptp(sample[:, a])]


def get_headers(X: Any) -> list[str] | None:
    """Return the column names of a DataFrame, if all are text."""
    headers = list(getattr(X, "columns", ()))
    return headers if headers and all(isinstance(name, str) for name in headers) else None


def resolve_column_names(concepts: Any, headers: list[str] | None, shape: tuple[int, int]) -> np.ndarray | None:
    """Return the names of the columns of a matrix of `shape`, from the selector's `concepts` and its own `headers`."""
    hint, names = "it seems transposed, as images must be its rows", headers
    if concepts is not None:
        require_concept_list(concepts)
        names = reconcile_names(headers, [str(name) for name in _flatten_items(concepts)])
    if names is None:
        return None
    if len(names) != shape[1]:
        cause = f"; {hint}" if len(names) == shape[0] else ""
        raise InputError(f"{len(names):,} concept names were given for a matrix of {shape[1]:,} columns{cause}")
    if all(map(is_image_name, names)):
        raise InputError(f"the columns of the matrix are image files, such as {names[0]!r}; {hint}")
    return np.array(names, object)


def find_moved_name(recorded: Sequence[str], given: Sequence[str]) -> tuple[int, int] | None:
    """Return the columns in `given` and in `recorded` of the first name that they have at different ones."""
    if len(given) != len(recorded) or list(given) == list(recorded):
        return None
    recorded_keys = [casefold_name(name) for name in recorded]
    columns = {key: column for column, key in enumerate(recorded_keys)}
    keys = enumerate(map(casefold_name, given))
    return next(
        ((column, columns[key]) for column, key in keys if key in columns and key != recorded_keys[column]), None
    )


def reconcile_names(recorded: Sequence[str] | None, given: Sequence[str]) -> list[str]:
    """Return the names of columns that have `recorded` names, for which the user has `given` a list too.

    The recorded names stay if the list is their dictionary, in any order. Otherwise it renames columns by position,
    provided that it moves no recorded name to another column.
    """
    if recorded is None or list(recorded) == list(given):
        return list(given)
    recorded_keys, given_keys = (set(map(casefold_name, names)) for names in (recorded, given))
    # A dictionary also has the few concepts that were merged for having equal token ids.
    if recorded_keys <= given_keys and len(given_keys) <= 1.01 * len(recorded):
        return list(recorded)
    if moved := find_moved_name(recorded, given):
        raise InputError(
            f"the concepts put {given[moved[0]]!r} at column {moved[0]}, but the matrix records it at column "
            f"{moved[1]}; omit the concepts to use the recorded names, or compute the matrix again"
        )
    return list(given)


def _flatten_items(values: Any) -> list[Any]:
    """Accept one item, a collection, an array, a tensor, and the outputs of `np.argwhere` and `np.nonzero`."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [] if values is None else [values]
    values = values.to_numpy() if hasattr(values, "columns") else values  # iterating a DataFrame gives its headers
    array = np.array(values.tolist() if hasattr(values, "tolist") else list(values), object)
    if np.squeeze(array).ndim > 1:
        raise InputError(f"expected a list of names or indices, or a mask, got shape {array.shape}")
    return [item.item() if hasattr(item, "item") else item for item in array.ravel()]


def _resolve_indices(items: list[Any], length: int, parameter: str) -> np.ndarray:
    """More than two values that are all 0 or 1 cannot be unique indices, so they are a mask."""
    if not all(isinstance(item, int) or (isinstance(item, float) and item.is_integer()) for item in items):
        raise InputError(f"{parameter} must be a mask or whole numbers, got {str(items)[:60]}")
    values = np.array(items, np.int64)
    if items and set(items) <= {0, 1} and (len(items) > 2 or isinstance(items[0], bool)):
        if len(items) != length:
            raise InputError(f"{parameter} is a mask of length {len(items):,}, and must have length {length:,}")
        return np.flatnonzero(values)
    if len(invalid := values[(values < -length) | (values >= length)]):
        raise InputError(f"{parameter}: index {invalid[0]} is not among the {length:,} of the matrix")
    return values % length
