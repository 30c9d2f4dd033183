"""The labels of a manifest or a directory, as people and their tools write them."""

import re
from collections.abc import Sequence
from decimal import Decimal

from conceptfilter.names import casefold_name, is_missing_label, map_first_spellings

# In a file these mean no label too, but in Python a string that was given as a label is one.
_UNSORTED_LABELS = {"unknown", "unsorted", "unclassified", "uncategorised", "uncategorized", "unidentified"}
_AMBIGUOUS_NULLS = {"NA", "N/A", "NaN", "nan", "NULL", "null", "None"}
_FORMATTED_NUMBER = re.compile(r"-?\d+([.,]\d+|([.,]\d+)?[eE][+-]\d\d)")  # as floats are printed: 1.0, 1,0 and 1e+05


def is_unsorted_label(label: str) -> bool:
    return is_missing_label(label) or casefold_name(label) in _UNSORTED_LABELS


def merge_spellings(labels: Sequence[str]) -> list[str | None]:
    """Give labels that differ only in case or spacing their first spelling, and None to those that mean no label."""
    names = dict.fromkeys(labels)
    spellings = map_first_spellings(names)
    classes = {name: None if is_missing_label(name) else spellings[casefold_name(name)] for name in names}
    return [classes[label] for label in labels]


def parse_label_columns(labels: Sequence[str], truth: Sequence[str]) -> tuple[list[str | None], list[str | None]]:
    """Parse the cells of both columns, with None for a missing value.

    `1.0` is `1`, unless another label is a fraction. `NA`, `nan` and the like are missing values if the other labels
    are numbers or no other label is missing; otherwise they are words.
    """
    cells = dict.fromkeys([*labels, *truth])
    numbers = {cell: Decimal(cell.replace(",", ".")) for cell in cells if _FORMATTED_NUMBER.fullmatch(cell)}
    are_whole = all(number == number.to_integral() for number in numbers.values())
    values = {cell: str(int(numbers[cell])) if are_whole and cell in numbers else cell for cell in cells}
    others = {values[cell] for cell in set(labels) - _AMBIGUOUS_NULLS}
    named = {value for value in others if not is_unsorted_label(value)}
    has_nulls = bool(named) and (not any(map(is_missing_label, others)) or all(map(str.isdecimal, named)))
    values |= {
        cell: "" for cell in cells if is_unsorted_label(values[cell]) or (has_nulls and cell in _AMBIGUOUS_NULLS)
    }
    classes = merge_spellings([values[cell] for cell in (*labels, *truth)])
    return classes[: len(labels)], classes[len(labels) :]
