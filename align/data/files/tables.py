"""Rows from a grid of cells.

Every cell stays text, so "NA" and "007" are replies. The header is the row that names the most columns that we know,
and a title above it is skipped, as is the header again where files were joined.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from align.data.files.headers import is_header
from align.data.layouts.columns import KNOWN, NO_COLUMN, ROLES, column_name, position, split_path
from align.data.skipped import BadRow
from align.errors import UserError
from align.options.shared import DatasetOptions
from align.system.terminal import say

Rows = Iterator[tuple[int, Any]]  # a row's number, and its fields or the BadRow that it is
Grid = Iterable[tuple[int, Sequence[str] | BadRow]]

HEAD_ROWS = 30  # how far down a header may be


class ErrorCell(str):
    """A formula's error, such as #N/A, where a value should be."""


def known_names(cells: Sequence[str], options: DatasetOptions) -> int:
    """How many of these cells name columns that we know, or that --columns gives. Alone, only a prompt's counts."""
    names = {column_name(cell) for cell in cells if cell.strip() and len(cell) < 100}
    known = KNOWN if sum(bool(cell.strip()) for cell in cells) > 1 else ROLES["prompt"]
    given = [start for name in _given(options) for start in (name, split_path(name)[0]) if position(start) is None]
    return len(names & {*known, *map(column_name, given)})


def _given(options: DatasetOptions) -> list[str]:
    """The names, positions and paths in --columns."""
    names = [name for names in options.columns.values() for name in str(names).split("+")]
    return [name for name in names if column_name(name) != NO_COLUMN]


def _names_its_role(cells: Sequence[str], options: DatasetOptions) -> bool:
    """Whether the cell at some position in --columns is a name for that very field."""
    places = {column_name(role): position(place) or 0 for role, place in options.columns.items()}
    return any(0 < n <= len(cells) and column_name(cells[n - 1]) in ROLES.get(role, ()) for role, n in places.items())


def _starts_with_header(file: str, number: int, rows: list[Sequence[str]], options: DatasetOptions) -> bool:
    """For a table that is read by position, and whose first row, `number`, has no names that we know."""
    first, *below = rows
    places = sorted({(position(split_path(name)[0]) or 0) - 1 for name in _given(options)} & set(range(len(first))))
    found = is_header(first, below, places)
    cells = ", ".join(f"{first[place].strip():.40}" for place in places)
    if found is None:
        names = {str(place + 1): column_name(first[place]) for place in places}
        by_name = ",".join(
            f"{role}={'+'.join(names.get(each.strip(), each) for each in str(given).split('+'))}"
            for role, given in options.columns.items()
        )
        raise UserError(
            f"{file}, row {number}: there is no telling whether this row ({cells}) is a header or data. If it is data, "
            f"put a header above it that names the fields. If it is a header, use its names: --columns {by_name}"
        )
    if found:
        say(f"{file}: row {number} ({cells}) is taken for a header.")
    return found


def with_header(file: str, grid: Grid, options: DatasetOptions) -> Rows:
    grid = ((number, cells) for number, cells in grid if isinstance(cells, BadRow) or any(map(str.strip, cells)))
    head = list(islice(grid, HEAD_ROWS))
    sound = [(place, cells) for place, (_, cells) in enumerate(head) if not isinstance(cells, BadRow)]
    if not sound:
        yield from head
        return
    given = _given(options)
    filled = {place: sum(bool(cell.strip()) for cell in cells) for place, cells in sound}
    start, header = max(sound, key=lambda row: known_names(row[1], options))
    by_position = bool(given) and all(position(split_path(name)[0]) is not None for name in given)
    if known_names(header, options) < (2 if by_position and not _names_its_role(header, options) else 1):
        start, header = next((row for row in sound if filled[row[0]] > 1), sound[0])  # a title fills one cell
        rows = [cells for place, cells in sound if place >= start]
        if by_position and not _starts_with_header(file, head[start][0], rows, options):
            start, header = start - 1, [""] * max(len(cells) for _, cells in sound)
    while header and not header[-1].strip() and any(map(str.strip, header)):  # a separator that ends each line
        header = header[:-1]
    if any(filled.get(place, 0) >= max(3, filled.get(start, 0)) for place in range(start)):
        raise UserError(f"{file}, row {head[start][0]}: this header has rows of data above it. Move it to the top.")
    titles = ["" if by_position and position(cell) is not None else cell.strip() for cell in header]
    names = [title or f"column_{place}" for place, title in enumerate(titles, 1)]
    if twice := [name for name, count in Counter(map(column_name, names)).items() if count > 1 and name in KNOWN]:
        raise UserError(f"{file}, row {head[start][0]}: two columns are named {twice[0]}.")
    used = {name for name in names if by_position or known_names([name, "-"], options)}
    for number, cells in chain(head[start + 1 :], grid):
        if isinstance(cells, BadRow):
            yield number, cells
        elif errors := [
            name for name, cell in zip(names, cells, strict=False) if isinstance(cell, ErrorCell) and name in used
        ]:
            yield number, BadRow(f"{errors[0]} holds a formula's error")
        elif any(map(str.strip, cells[len(names) :])):
            yield number, BadRow(f"it has more cells than the header's {len(names)}: is a separator not quoted?")
        elif not all(cell.strip("\ufeff ") == name.strip() for cell, name in zip_longest(cells, header, fillvalue="")):
            yield number, dict(zip(names, cells, strict=False))
