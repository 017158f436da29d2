"""What --columns says of one table: the columns that play each role, and new names for values in its rows."""

import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from align.data.layouts.columns import NO_COLUMN, ROLES, column_name, column_names, position, split_path
from align.data.layouts.conversations import parse_cell
from align.data.layouts.layout import Row
from align.data.skipped import BadRow
from align.errors import UserError, suggest
from align.options.shared import DatasetOptions

TYPO = 0.8  # a name that is this like a role is a slip, and not a name for reward functions


@dataclass(frozen=True)
class ColumnMapping:
    roles: dict[str, list[str]] = field(default_factory=dict)  # a role with no columns is played by none
    added: dict[str, list[str]] = field(default_factory=dict)  # by a new column's name, the path to its value

    def extended(self, row: Row) -> Row:
        """Return the row with the new columns, where it has values for them."""
        if not self.added:
            return row
        found = {name: value_at(row, path) for name, path in self.added.items()}
        kept = {name: value for name, value in row.items() if name not in found}
        return kept | {name: value for name, value in found.items() if value is not None}


def column_mapping(file: str, rows: list[Row], options: DatasetOptions) -> ColumnMapping:
    """Resolve --columns against a table's first `rows`. Only `winner` may have several columns, joined by +."""
    mapping = ColumnMapping()
    for given, wanted in options.columns.items():
        name = column_name(given)
        if name not in ROLES:
            if near := get_close_matches(name, ROLES, n=1, cutoff=TYPO):
                raise UserError(
                    f"--columns: there is no field {given}. Did you mean {near[0]}? They are {', '.join(ROLES)}."
                )
            mapping.added[name] = _path(file, rows, str(wanted))
            continue
        mapping.roles[name] = []
        if column_name(wanted) == NO_COLUMN and NO_COLUMN not in column_names(rows):
            continue
        for each in str(wanted).split("+") if name == "winner" else [str(wanted)]:
            path = _path(file, rows, each)
            column = ".".join(path)
            mapping.roles[name].append(column)
            if len(path) > 1:
                mapping.added[column] = path
            if name == "label" and name not in column_names(rows):  # reward functions often ask for it
                mapping.added[name] = path
    return mapping


def _path(file: str, rows: list[Row], wanted: str) -> list[str]:
    """Return the column that a name or a position means, followed by any steps into its value."""
    columns = column_names(rows)
    if column_name(wanted) in columns:  # a header may have dots of its own
        return [column_name(wanted)]
    first, *steps = split_path(wanted)
    place = position(first)
    if column_name(first) in columns:
        path = [column_name(first)]
    elif place is not None and 1 <= place <= len(columns):
        path = [columns[place - 1]]
    else:
        raise UserError(f"{file} has no column {first}.{suggest(first, columns)} It has {', '.join(columns):.300}.")
    for step in steps:
        path.append(step if _is_index(step) else column_name(step))
        if all(value_at(row, path) is None for row in rows):
            inside = ", ".join(dict.fromkeys(key for row in rows for key in children(value_at(row, path[:-1]))))
            raise UserError(
                f"{file} has nothing at {wanted}.{suggest(step, inside.split(', '))} "
                f"{'.'.join(path[:-1])} has {inside or 'no fields':.300}."
            )
    return path


def _is_index(step: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", step))


def children(value: Any) -> dict[str, Any]:
    """Return an object's values by plain name, or a list's by index. A table's cell may hold either as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            value = parse_cell(value)
        except BadRow:
            return {}
    if isinstance(value, dict):
        return {column_name(name): item for name, item in value.items()}
    return {str(index): item for index, item in enumerate(value)} if isinstance(value, list | tuple) else {}


def value_at(row: Row, path: list[str]) -> Any:
    """Return the value at a path, or None if there is none. A list's indices count from 0, or back from -1."""
    value = row.get(path[0])
    for step in path[1:]:
        inside = children(value)
        value = inside.get(str(len(inside) + int(step)) if step.startswith("-") else step)
    return value
