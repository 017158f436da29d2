"""Rows from Excel and OpenDocument workbooks."""

import re
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError

from align.data.files.tables import HEAD_ROWS, ErrorCell, Rows, known_names, with_header
from align.errors import UserError, first_line, suggest
from align.options.shared import DatasetOptions


def workbook_rows(path: Path, options: DatasetOptions) -> Rows:
    """Return the rows of --sheet, or else of the one sheet whose header we know."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = _pick_sheet(path, book.sheet_names, options.sheet)
            sheets = {
                name: book.get_sheet_by_name(name).to_python(skip_empty_area=False, preserve_errors=True)
                for name in names
            }
    except CalamineError as error:
        raise UserError(f"{path} is not a workbook that can be read: {first_line(error)}") from error
    grids = {name: [[_cell_text(cell) for cell in row] for row in rows] for name, rows in sheets.items() if rows}
    fits = {name: max(known_names(cells, options) for cells in grid[:HEAD_ROWS]) for name, grid in grids.items()}
    names = [name for name, fit in fits.items() if fit >= min(2, max(fits.values()))]
    if len(names) > 1:
        raise UserError(f"{path} has data on several sheets: {', '.join(names)}. Pick one with --sheet.")
    return with_header(str(path), enumerate(grids[names[0]] if names else [], 1), options)


def _pick_sheet(path: Path, names: list[str], wanted: str | None) -> list[str]:
    if wanted is None:
        return names
    by_name = {str(place): name for place, name in enumerate(names, 1)} | {name.strip().lower(): name for name in names}
    name = by_name.get(wanted.strip().lower())
    if name is None:
        raise UserError(f"{path} has no sheet {wanted}. It has {', '.join(names)}.{suggest(wanted, names)}")
    return [name]


def _cell_text(cell: Any) -> str:
    if isinstance(cell, CellError):
        return ErrorCell(cell)
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else re.sub(r"\r\n?", "\n", str(cell))
