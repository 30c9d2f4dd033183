"""Text and CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from conceptfilter.errors import InputError
from conceptfilter.io.outputs import write_atomic
from conceptfilter.runtime.progress import log

_DELIMITERS = ",;\t|"
_DELIMITER_HINT = re.compile(r"\Asep=.$", re.MULTILINE)  # a first line for Excel
_MAX_HEADER_ROW = 8  # allows for a title and notes above the header

# A spreadsheet evaluates a cell that starts like this. Writing prefixes an apostrophe, and reading removes it.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]  # without empty cells at the end


def read_text(path: Path, encoding: str, errors: str = "strict") -> str:
    remedy = "save it as UTF-8, or name its encoding with --encoding (such as cp1252 or utf-16)"
    try:
        text = path.read_text(encoding, errors).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text ({error}): {remedy}") from error
    except LookupError as error:
        raise InputError(f"there is no text encoding called {encoding!r}") from error
    if "\0" in text:
        raise InputError(f"{path} is not {encoding} text: {remedy}")
    return text


def parse_rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    reader = csv.reader(io.StringIO(_DELIMITER_HINT.sub("", text, count=1)), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(line, [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}; is a quotation mark left open?") from error


def detect_delimiter(path: Path, text: str, score_row: Callable[[Row], int | None]) -> tuple[str, int] | None:
    """Return the delimiter and the index of the first row with the highest score. A score of None excludes a row."""
    candidates = []
    for delimiter in _DELIMITERS:
        with suppress(InputError):  # under a wrong delimiter, a long row can exceed the csv module's field limit
            for index, row in enumerate(islice(parse_rows(path, text, delimiter), _MAX_HEADER_ROW)):
                if (score := score_row(row)) is not None:
                    candidates.append((score, delimiter, index))
    return min(candidates, key=lambda candidate: (-candidate[0], candidate[2]))[1:] if candidates else None


def find_table(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> tuple[list[str], list[Row]] | None:
    """Return the column keys and the rows below the header, under the delimiter that gives it the most columns."""
    detected = detect_delimiter(path, text, lambda row: len(row.cells) if is_header(_normalise_headers(row)) else None)
    if detected is None:
        return None
    delimiter, position = detected
    header, *rows = islice(parse_rows(path, text, delimiter), position, None)
    if position:
        log.warning(f"{path}: took line {header.line} as the header, and skipped what is above it.")
    return _normalise_headers(header), [row for row in rows if row.cells != header.cells]


def pick_cells(path: Path, keys: list[str], row: Row, requested_columns: Sequence[str]) -> list[str]:
    """Return the requested columns of a row, empty where the table has none."""
    if len(row.cells) > len(keys):
        raise InputError(
            f"{path}, line {row.line}: {len(row.cells)} cells under {len(keys)} headings; "
            "put a value that contains the separator in double quotes"
        )
    if repeated := [key for key in requested_columns if keys.count(key) > 1]:
        raise InputError(f"{path}: more than one column is headed {repeated[0]!r}")
    cells = dict(zip(keys, row.cells, strict=False))
    return [require_single_line(path, row, cells.get(key, "")) for key in requested_columns]


def require_single_line(path: Path, row: Row, cell: str) -> str:
    """Reject a multi-line cell: after an unclosed quotation mark, the following rows are parsed as one cell."""
    if "\n" in cell.strip():
        raise InputError(f"{path}, line {row.line}: a cell runs over several lines; is a quotation mark left open?")
    return cell.strip()


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(_escape_formulas(row.values()) for row in rows)
    return text.getvalue()


def encode_table(rows: Sequence[Mapping[str, object]]) -> bytes:
    return format_table(rows).encode(errors="surrogateescape")


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    write_atomic(path, encode_table(rows))


def _escape_formulas(cells: Iterable[object]) -> list[object]:
    return [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells]


def _normalise_headers(row: Row) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell).casefold() for cell in row.cells]
