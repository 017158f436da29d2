"""Finding the --columns that read a table whose fields lie inside its columns."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from align.data.layouts.columns import column_names
from align.data.layouts.conversations import is_turn
from align.data.layouts.layout import Layout, RequiredContent, Row
from align.data.layouts.mapping import children, column_mapping, value_at
from align.data.layouts.recognition import recognise
from align.data.layouts.rows import to_example
from align.data.layouts.verdicts import AmbiguousWinner, names_a_side
from align.data.skipped import BadRow
from align.errors import UserError
from align.options.shared import DatasetOptions

MAX_PATHS = 1000  # that are looked at

Paths = dict[str, list[str]]  # by a field's own name, the dotted paths to it


def advice_on_nested_fields(
    file: str, rows: list[Row], options: DatasetOptions, required: RequiredContent
) -> str | None:
    """Return a message that ends in a command that reads these rows, or None if no such command is found."""
    with suppress(UserError):
        found = _columns_with_paths(file, rows, options, required)
        if found != options.columns and _reads(file, rows, options.model_copy(update={"columns": found}), required):
            option = "--columns " + shlex.quote(",".join(f"{name}={path}" for name, path in found.items()))
            command = f"align data {shlex.quote(file)} {option}" if Path(file).is_file() else option
            return f"{file}: its fields lie inside its columns. Name them by their paths, in any command:\n  {command}"
    return None


def _columns_with_paths(
    file: str, rows: list[Row], options: DatasetOptions, required: RequiredContent
) -> dict[str, Any]:
    """Recognise the table as if its inner fields were columns, and give the paths of those that the layout uses."""
    paths = _inner_fields(rows)
    values = {name: [value_at(row, each[0].split(".")) for row in rows] for name, each in paths.items()}
    flat = [row | {name: column[place] for name, column in values.items()} for place, row in enumerate(rows)]
    try:
        layout = _layout(file, flat, options, required)
    except UserError:  # a winner can also be known by its values
        winner = next((name for name, column in values.items() if _names_winners(column)), None)
        if winner is None:
            raise
        layout = _layout(
            file, flat, options.model_copy(update={"columns": options.columns | {"winner": winner}}), required
        )
    used = layout.columns() | {"system": layout.fields["system"]}
    inner = {}
    for role, joined in used.items():
        names = joined.split("+")
        if not paths.keys() & set(names):
            continue
        if role == "winner":  # each annotator's verdict counts
            inner[role] = "+".join(path for name in names for path in paths.get(name, [name]))
        else:
            inner[role] = paths[joined][0]
    return inner | options.columns


def _inner_fields(rows: list[Row]) -> Paths:
    """Return the paths to the inner fields. A name gets its first path, and the same in other items of its lists."""
    found = dict.fromkeys(path for row in rows for name, value in row.items() for path in _leaves(value, (name,)))
    columns = column_names(rows)
    fields: Paths = {}
    shapes: dict[str, list[str]] = {}  # by a field's name, its first path without the indices
    for path in list(found)[:MAX_PATHS]:
        shape = [step for step in path if not step.isdecimal()]
        name = path[-1]
        if name not in columns and shapes.setdefault(name, shape) == shape:
            fields.setdefault(name, []).append(".".join(path))
    return fields


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the paths to the fields inside a value. Messages and lists of plain values count as one field."""
    inside = children(value)
    is_list = "0" in inside
    is_whole = is_turn(inside) or (is_list and all(is_turn(item) or not children(item) for item in inside.values()))
    if is_whole or not inside:
        yield path
    else:
        for step, item in inside.items():
            yield from _leaves(item, (*path, step))


def _names_winners(column: list[Any]) -> bool:
    votes = [value for value in column if value is not None]
    return bool(votes) and all(map(names_a_side, votes))


def _layout(file: str, rows: list[Row], options: DatasetOptions, required: RequiredContent) -> Layout:
    return recognise(file, rows, column_mapping(file, rows, options), options.winner_values, required)


def _reads(file: str, rows: list[Row], options: DatasetOptions, required: RequiredContent) -> bool:
    """Return whether any of the rows is sound when it is read with these options."""
    layout = _layout(file, rows, options, required)
    mapping = column_mapping(file, rows, options)
    for row in rows:
        with suppress(BadRow, AmbiguousWinner):
            to_example(layout, mapping.extended(row), required, file, 1)
            return True
    return False
