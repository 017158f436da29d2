"""Rows from grids of cells: delimited text and workbooks.

Every cell stays text, so "NA" and "007" are replies. The header is the first row that names the columns of a layout,
which also settles the separator, and skips any title above it.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from align.data.columns import KNOWN, column_name, position
from align.data.ledger import BadRow
from align.data.limits import MAX_CHARACTERS, TOO_LARGE
from align.errors import UserError, first_line, suggest
from align.options.shared import Reading

Rows = Iterator[tuple[int, Any]]  # a row's number, and its fields or the BadRow that it is
Grid = Iterable[tuple[int, Sequence[str] | BadRow]]

SEPARATORS = ",\t;|"
HEAD_ROWS = 30  # how far down a header may be


def has_header(head: list[str]) -> bool:
    """Whether a text file is really a table, as Excel's "Text (tab delimited)" is."""
    return any(_named(cells, ()) >= 2 for separator in SEPARATORS for cells in _peek(head, separator))


def delimited_rows(file: str, head: list[str], lines: Iterable[str], options: Reading) -> Rows:
    def fit(separator: str) -> tuple[int, int]:
        rows = _peek(head, separator)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        return max((_named(cells, options.columns.values()) for cells in rows), default=0), max(
            widths.values(), default=0
        )

    separator = max(SEPARATORS, key=fit)
    lone = [cells for cells in _peek(head, separator) if _named(cells, options.columns.values())][:1]
    if lone and len(lone[0]) == 1:  # one column: whatever looks like a separator is part of the text
        separator = "\x1f"
    return _with_header(file, _cells(lines, separator), options)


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


def _cells(lines: Iterable[str], separator: str) -> Grid:
    """Rows are numbered as a spreadsheet shows them."""
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader, number = csv.reader(recorded(), delimiter=separator, strict=True), 0
    with _large_cells():
        while True:
            number += 1
            taken.clear()
            try:
                yield number, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    yield number, BadRow(TOO_LARGE)
                elif separator in "\t\x1f" and len(taken) == 1:  # such files are often written with no quoting at all
                    yield number, taken[0].rstrip("\n").split(separator)
                else:
                    swallowed = f", and takes in the {len(taken) - 1} lines after it" if len(taken) > 1 else ""
                    yield number, BadRow(f"a quotation mark in it is not closed or not doubled{swallowed}")


def workbook_rows(path: Path, options: Reading) -> Rows:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            names = _pick_sheet(path, book.sheet_names, options.sheet)
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except CalamineError as error:
        raise UserError(f"{path} is not a workbook that can be read: {first_line(error)}") from error
    grids = {name: [[_cell_text(cell) for cell in row] for row in rows] for name, rows in sheets.items() if rows}
    fits = {
        name: max(_named(cells, options.columns.values()) for cells in grid[:HEAD_ROWS]) for name, grid in grids.items()
    }
    names = [name for name, fit in fits.items() if fit >= min(2, max(fits.values()))]
    if len(names) > 1:
        raise UserError(f"{path} has data on several sheets: {', '.join(names)}. Pick one with --sheet.")
    return _with_header(str(path), enumerate(grids[names[0]] if names else [], 1), options)


def _pick_sheet(path: Path, names: list[str], wanted: str | None) -> list[str]:
    if wanted is None:
        return names
    by_name = {str(place): name for place, name in enumerate(names, 1)} | {name.strip().lower(): name for name in names}
    if (name := by_name.get(wanted.strip().lower())) is None:
        raise UserError(f"{path} has no sheet {wanted}. It has {', '.join(names)}.{suggest(wanted, names)}")
    return [name]


def _cell_text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else re.sub(r"\r\n?", "\n", str(cell))


def _named(cells: Sequence[str], mapped: Iterable[Any]) -> int:
    """How many of these cells are the names of columns that we know, or that --columns gives."""
    names = {column_name(cell) for cell in cells if len(cell) < 100}
    return len(names & KNOWN.union(column_name(name) for name in mapped if position(name) is None))


def _with_header(file: str, grid: Grid, options: Reading) -> Rows:
    grid = ((number, cells) for number, cells in grid if isinstance(cells, BadRow) or any(map(str.strip, cells)))
    head = list(islice(grid, HEAD_ROWS))
    sound = [(place, cells) for place, (_, cells) in enumerate(head) if not isinstance(cells, BadRow)]
    if not sound:
        yield from head
        return
    mapped = options.columns.values()
    filled = {place: sum(bool(cell.strip()) for cell in cells) for place, cells in sound}
    start, header = max(sound, key=lambda row: _named(row[1], mapped))
    by_position = bool(mapped) and all(position(name) is not None for name in mapped)
    if _named(header, mapped) < (min(2, len(header)) if by_position else 1):
        start, header = next((row for row in sound if filled[row[0]] > 1), sound[0])  # a title fills one cell
        if by_position:  # there is no header
            start, header = start - 1, [""] * max(len(cells) for _, cells in sound)
    if any(filled.get(place, 0) >= max(3, filled.get(start, 0)) for place in range(start)):
        raise UserError(f"{file}, row {head[start][0]}: this header has rows of data above it. Move it to the top.")
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(header, 1)]
    if twice := [name for name, count in Counter(map(column_name, names)).items() if count > 1 and name in KNOWN]:
        raise UserError(f"{file}, row {head[start][0]}: two columns are named {twice[0]}.")
    for number, cells in chain(head[start + 1 :], grid):
        if isinstance(cells, BadRow):
            yield number, cells
        elif any(map(str.strip, cells[len(names) :])):
            yield number, BadRow(f"it has more cells than the header's {len(names)}: is a separator not quoted?")
        elif [cell.strip().lstrip("\ufeff") for cell in cells] != [
            cell.strip() for cell in header
        ]:  # joined files repeat it
            yield number, dict(zip(names, cells, strict=False))
