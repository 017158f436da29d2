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
    """Count the cells that name a column that we know or that --columns gives. A lone cell must name a prompt."""
    names = {column_name(cell) for cell in cells if cell.strip() and len(cell) < 100}
    known = KNOWN if sum(bool(cell.strip()) for cell in cells) > 1 else ROLES["prompt"]
    given = [start for name in _given(options) for start in (name, split_path(name)[0]) if position(start) is None]
    return len(names & {*known, *map(column_name, given)})


def _given(options: DatasetOptions) -> list[str]:
    """Return the names, positions and paths in --columns."""
    names = [name for names in options.columns.values() for name in str(names).split("+")]
    return [name for name in names if column_name(name) != NO_COLUMN]


def _names_its_role(cells: Sequence[str], options: DatasetOptions) -> bool:
    """Return whether the cell at some position in --columns is a name for that very field."""
    for role, given in options.columns.items():
        number = position(given) or 0
        if 0 < number <= len(cells) and column_name(cells[number - 1]) in ROLES.get(column_name(role), ()):
            return True
    return False


def _starts_with_header(file: str, number: int, rows: list[Sequence[str]], options: DatasetOptions) -> bool:
    """Decide whether a table that is read by position has a header, though row `number` has no known names."""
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
    """Yield each row below the header, as a dictionary by column name or as the `BadRow` that it is."""
    grid = ((number, cells) for number, cells in grid if isinstance(cells, BadRow) or any(map(str.strip, cells)))
    head = list(islice(grid, HEAD_ROWS))
    if all(isinstance(cells, BadRow) for _, cells in head):
        yield from head
        return
    given = _given(options)
    by_position = bool(given) and all(position(split_path(name)[0]) is not None for name in given)
    header_index, header = _find_header(file, head, by_position, options)
    titles = ["" if by_position and position(cell) is not None else cell.strip() for cell in header]
    names = [title or f"column_{number}" for number, title in enumerate(titles, 1)]
    for name, count in Counter(map(column_name, names)).items():
        if count > 1 and name in KNOWN:
            raise UserError(f"{file}, row {head[header_index][0]}: two columns are named {name}.")
    # `known_names` takes a lone cell only for a prompt, so each name is given a neighbour.
    used = {name for name in names if by_position or known_names([name, "-"], options)}
    for number, cells in chain(head[header_index + 1 :], grid):
        if isinstance(cells, BadRow):
            yield number, cells
            continue
        row = dict(zip(names, cells, strict=False))
        if errors := [name for name, cell in row.items() if isinstance(cell, ErrorCell) and name in used]:
            yield number, BadRow(f"{errors[0]} holds a formula's error")
        elif any(map(str.strip, cells[len(names) :])):
            yield number, BadRow(f"it has more cells than the header's {len(names)}: is a separator not quoted?")
        elif not _repeats(cells, header):
            yield number, row


def _find_header(
    file: str, head: list[tuple[int, Sequence[str] | BadRow]], by_position: bool, options: DatasetOptions
) -> tuple[int, Sequence[str]]:
    """Return the header's index in `head`, and its cells. With no header, they are empty and just above the data."""
    sound = {index: cells for index, (_, cells) in enumerate(head) if not isinstance(cells, BadRow)}
    filled = {index: sum(bool(cell.strip()) for cell in cells) for index, cells in sound.items()}
    start = max(sound, key=lambda index: known_names(sound[index], options))
    header = sound[start]
    names_needed = 2 if by_position and not _names_its_role(header, options) else 1
    if known_names(header, options) < names_needed:
        start = next((index for index in sound if filled[index] > 1), min(sound))  # a title fills one cell
        header = sound[start]
        rows = [cells for index, cells in sound.items() if index >= start]
        if by_position and not _starts_with_header(file, head[start][0], rows, options):
            start -= 1
            header = [""] * max(map(len, sound.values()))
    while header and not header[-1].strip() and any(map(str.strip, header)):  # a separator that ends each line
        header = header[:-1]
    if any(filled.get(index, 0) >= max(3, filled.get(start, 0)) for index in range(start)):
        raise UserError(f"{file}, row {head[start][0]}: this header has rows of data above it. Move it to the top.")
    return start, header


def _repeats(cells: Sequence[str], header: Sequence[str]) -> bool:
    return all(cell.strip("\ufeff ") == name.strip() for cell, name in zip_longest(cells, header, fillvalue=""))
