"""Labels, class counts and seeds as users give them, and labels as class indices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import count, islice
from numbers import Integral, Real
from typing import Any

import numpy as np

from conceptfilter import InputError
from conceptfilter.images import is_missing_label
from conceptfilter.io import casefold_name

type Label = str | int | None


def parse_labels(y: Any, row_count: int, reads_null_text: bool = True) -> list[Label]:
    """Return all strings or all integers, with None for an unlabelled row: None, NaN, `pd.NA`, -1 or ""."""
    if y is None:
        return [None] * row_count
    if isinstance(y, Mapping | Set):
        raise InputError(f"y must be a sequence with one label for each image, got a {type(y).__name__}")
    values = np.asarray(y if hasattr(y, "__array__") or not isinstance(y, Iterable) else list(y), dtype=object)
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise InputError(f"y must have one label for each image, got shape {values.shape}")
    if len(values) != row_count:
        raise InputError(f"{len(values):,} labels were given for {row_count:,} images")
    labels = [_parse_label(value) for value in values.ravel()]
    if reads_null_text and None not in labels:  # numpy turns NaN and None into text in an array of strings
        labels = [None if label in ("nan", "None") else label for label in labels]
    examples = {type(label): label for label in labels if label is not None}
    if len(examples) > 1:
        raise InputError(f"labels must be all text or all whole numbers, got {examples[str]!r} and {examples[int]}")
    return labels


def parse_indices(indices: Any, row_count: int) -> list[int]:
    """Return the rows that an index, a sequence of indices or a boolean mask selects."""
    values = np.asarray(list(indices) if isinstance(indices, Set | Iterator) else indices).ravel()
    if values.dtype == bool and len(values) == row_count:
        return np.flatnonzero(values).tolist()
    if len(values) and values.dtype.kind not in "iu":
        raise InputError(f"indices must be whole numbers or a mask of length {row_count}, got dtype {values.dtype}")
    if len(invalid := values[(values < 0) | (values >= row_count)]):
        raise InputError(f"indices must be in [0, {row_count}), got {invalid[0]}")
    return values.astype(int).tolist()


def encode_labels(labels: Sequence[Label]) -> tuple[list[Any], np.ndarray]:
    """Return the sorted known classes, and each row's index among them or -1."""
    classes: list[Any] = sorted({label for label in labels if label is not None})
    indices = {label: index for index, label in enumerate(classes)}
    return classes, np.array([indices.get(label, -1) for label in labels])


def decode_labels(classes: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `classes[indices]`. Index -1 gives -1 among numbers, and None among strings."""
    return np.array([*classes, None if classes.dtype == object else -1], classes.dtype)[indices]


def extend_classes(known_classes: list[Any], class_count: int, as_text: bool = False) -> list[Any]:
    """Append labels for the new classes, none of which equals a known one: "cluster N", or the next free numbers."""
    candidates: Iterable[Label]
    if as_text or any(isinstance(label, str) for label in known_classes):
        used_names = set(map(casefold_name, known_classes))
        candidates = (name for index in count(len(known_classes)) if (name := f"cluster {index}") not in used_names)
    else:
        candidates = count(max(known_classes, default=-1) + 1)
    return [*known_classes, *islice(candidates, class_count - len(known_classes))]


def parse_class_count(value: object, parameter: str, labels: Sequence[Label]) -> int | None:
    """Return the requested number of classes, or None if it is to be estimated."""
    if value is None or value == "auto":
        return None
    if value == "known":
        return len(set(labels) - {None})
    if not str(value).isdecimal():
        raise InputError(f"{parameter} must be 'known', a whole number or 'auto', got {value!r}")
    return int(str(value))


def check_class_count(class_count: int | None, labels: Sequence[Label], parameter: str) -> None:
    """Check that `labels` allow `class_count` known and new classes together."""
    known_count, unlabelled_count = len(set(labels) - {None}), labels.count(None)
    minimum, maximum = max(known_count, 2), known_count + unlabelled_count
    if class_count is not None and not minimum <= class_count <= maximum:
        raise InputError(
            f"{parameter}={class_count} is too {'few' if class_count < minimum else 'many'}: it must be in "
            f"[{minimum}, {maximum}] for {known_count} known classes and {unlabelled_count} unlabelled images"
        )


def parse_seed(value: object, parameter: str) -> int:
    if not isinstance(value, Integral) or int(value) < 0:
        raise InputError(f"{parameter} must be a non-negative integer, got {value!r}")
    return int(value)


def _parse_label(value: Any) -> Label:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str):
        return None if is_missing_label(value) else value
    # NaN is unequal to itself, and `pd.NA == pd.NA` is `pd.NA`.
    if value is None or (value == value) is not True or value == -1:
        return None
    if not (isinstance(value, Real) and float(value) >= 0 and float(value).is_integer()):
        raise InputError(f"labels must be all text or all whole numbers from 0, or None or -1 for none; got {value!r}")
    return int(value)  # type: ignore[call-overload]
