"""Rows from CSV and its kin. The separator is the one under which the header makes sense."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice, pairwise

from align.data.files.tables import HEAD_ROWS, Grid, Rows, known_names, with_header
from align.data.limits import MAX_CHARACTERS, TOO_LARGE
from align.data.skipped import BadRow
from align.options.shared import DatasetOptions

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"


def has_header(head: list[str], options: DatasetOptions) -> bool:
    """Return whether a text file is really a table, as Excel's "Text (tab delimited)" is."""
    for separator in SEPARATORS:
        rows = [cells for cells in _peek(head, separator) if cells]
        for cells, below in pairwise(rows):
            if known_names(cells, options) >= 2 and len(below) == len(cells):
                return True
    return False


def delimited_rows(file: str, head: list[str], lines: Iterable[str], options: DatasetOptions) -> Rows:
    """Return the rows in `lines`, of which `head` are the first."""
    separator = _likeliest_separator(head, options)
    header = _header(head, separator, options)
    if len(header) == 1 and known_names(header, options) == 1:
        separator = NO_SEPARATOR
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed by hand, as `a, b, c`
    return with_header(file, _cells(lines, separator, spaced, len(header)), options)


def _likeliest_separator(head: list[str], options: DatasetOptions) -> str:
    """Return the separator that gives the most known names in the header, and then the most rows of one width."""

    def fit(separator: str) -> tuple[int, int]:
        widths = Counter(len(cells) for cells in _peek(head, separator) if len(cells) > 1)
        return known_names(_header(head, separator, options), options), max(widths.values(), default=0)

    filled_lines = [line for line in head if line.strip()]
    first_row = _peek(filled_lines[:1], NO_SEPARATOR)
    if first_row and known_names(first_row[0], options) and not has_header(head, options):
        return NO_SEPARATOR  # under a lone `prompt`, whatever looks like a separator is part of the text
    return max(SEPARATORS, key=fit)


def _header(head: list[str], separator: str, options: DatasetOptions) -> list[str]:
    return max(_peek(head, separator), key=lambda cells: known_names(cells, options), default=[])


@contextmanager
def _large_cells() -> Iterator[None]:
    usual = csv.field_size_limit(MAX_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _peek(head: list[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with _large_cells(), suppress(csv.Error):
        rows += islice(csv.reader(head, delimiter=separator), HEAD_ROWS)
    return rows


def _cells(lines: Iterable[str], separator: str, spaced: bool, width: int) -> Grid:
    """Yield each row's cells, or the `BadRow` that it is, with its number as a spreadsheet shows it."""
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(recorded(), delimiter=separator, skipinitialspace=spaced, strict=True)
    number = 0
    with _large_cells():
        while True:
            taken.clear()
            try:
                rows: list[list[str] | BadRow] = [next(reader)]
            except StopIteration:
                return
            except csv.Error as error:
                swallowed = f", and takes in the {len(taken) - 1} lines after it" if len(taken) > 1 else ""
                unclosed = f"a quotation mark in it is not closed or not doubled{swallowed}"
                rows = [BadRow(TOO_LARGE if "field limit" in str(error) else unclosed)]
            # These files often have no quoting at all, so a cell's own quotation mark has run over whole rows.
            suspect = isinstance(rows[0], BadRow) or (separator == "\t" and len(taken) > 1)
            if (
                separator in ("\t", NO_SEPARATOR)
                and suspect
                and all(line.count(separator) == width - 1 for line in taken)
            ):
                rows = [line.rstrip("\n").split(separator) for line in taken]
            yield from enumerate(rows, number + 1)
            number += len(rows)
