"""Reading a source into examples, with an account of every row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from align.data.files.sources import TRAINING, Table, tables
from align.data.layouts.columns import ROLES, column_name
from align.data.layouts.gathering import gathered
from align.data.layouts.layout import Layout, RequiredContent, Row
from align.data.layouts.mapping import ColumnMapping, column_mapping
from align.data.layouts.nested import advice_on_nested_fields
from align.data.layouts.recognition import recognise
from align.data.layouts.rows import to_example
from align.data.layouts.tools import TOOL_KEYS
from align.data.layouts.verdicts import AmbiguousWinner
from align.data.limits import check_row
from align.data.skipped import BadRow, SkippedRows
from align.errors import UserError
from align.options.shared import DatasetOptions
from align.records import Example
from align.system.terminal import say

LAYOUT_ROWS = 100  # read before a table's layout is settled


@dataclass
class Data:
    examples: list[Example] = field(default_factory=list)
    layouts: dict[str, Layout] = field(default_factory=dict)  # by file
    rows: int = 0
    originals: list[Mapping[str, Any]] = field(
        default_factory=list
    )  # an example's row as it was, if replies were needed


def read(
    source: Any, options: DatasetOptions, need: RequiredContent, skipped: SkippedRows, splits: Sequence[str] = TRAINING
) -> Data:
    """Broken rows go into the skipped. A fault of a whole file is raised at once."""
    data = Data()
    for table in tables(source, options, splits):
        rows = _sound_rows(table, data, skipped)
        if not (head := list(islice(rows, LAYOUT_ROWS))):
            continue
        layout, mapping = _recognised(table.name, [row for _, row, _ in head], options, need)
        data.layouts[table.name] = layout
        examples = []
        for place, row, original in chain(head, rows):
            try:
                examples.append(to_example(layout, mapping.extended(row), need, table.name, place))
            except BadRow as problem:
                skipped.add(problem, table.name, place)
            except AmbiguousWinner as problem:
                raise UserError(f"{table.name}, row {place}: {problem}") from None
            else:
                if spellings := tuple(str(name) for name in original if column_name(name) != name):
                    examples[-1] = replace(examples[-1], spellings=spellings)
                data.originals += [original] * (need == "replies")
        data.examples += gathered(examples, layout, need, skipped)
    if not data.examples:
        skipped.check()
        raise UserError(f"{describe(source)} has no rows{' that are not broken' * bool(skipped.broken)}.")
    return data


def _recognised(
    file: str, rows: list[Row], options: DatasetOptions, need: RequiredContent
) -> tuple[Layout, ColumnMapping]:
    mapping = column_mapping(file, rows, options)
    try:
        layout = recognise(file, rows, mapping, options.winner_values, need)
    except UserError:
        if advice := advice_on_nested_fields(file, rows, options, need):
            raise UserError(advice) from None
        raise
    if need in ("preferences", "anything"):  # no reward function runs, so a name that nothing uses may be a slip
        used = {*layout.fields.values(), *ROLES, *TOOL_KEYS}
        for name in options.columns:
            if column_name(name) not in used:
                say(f"--columns: only reward functions see {name}, which is none of the fields {', '.join(ROLES)}.")
    return layout, mapping


def describe(source: Any) -> str:
    names = [source] if isinstance(source, str) else source
    return ", ".join(names) if isinstance(names, list) and names and isinstance(names[0], str) else "The data"


def _sound_rows(table: Table, data: Data, skipped: SkippedRows) -> Iterator[tuple[int, Row, Any]]:
    """Each row's number, its fields under plain column names, and the row as it was."""
    for place, original in table.rows:
        data.rows += 1
        try:
            if isinstance(original, BadRow):
                raise original
            if not isinstance(original, Mapping):
                raise BadRow("it is not an object with named fields")
            row = {column_name(name): _plain(value) for name, value in original.items()}
            if len(row) < len(original):
                raise BadRow("two of its fields have names that differ only in case or punctuation")
            check_row(row)
        except BadRow as problem:
            skipped.add(problem, table.name, place)
        else:
            yield place, row, original


def _plain(value: Any) -> Any:
    """pandas holds lists as arrays, and a missing value as NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value
