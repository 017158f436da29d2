"""Reading a source into examples, with an account of every row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from align.data.files.sources import TRAINING, Table, tables
from align.data.layouts.columns import ROLES, column_name
from align.data.layouts.gathering import gather_by_prompt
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

LAYOUT_ROWS = 100  # from which a table's layout is recognised


@dataclass
class Data:
    """What was read from a source. `originals` has each example's row as it was, if "replies" were required."""

    examples: list[Example] = field(default_factory=list)
    layouts: dict[str, Layout] = field(default_factory=dict)  # by file
    rows: int = 0
    originals: list[Mapping[str, Any]] = field(default_factory=list)


class _SoundRow(NamedTuple):
    number: int
    fields: Row  # under plain column names
    original: Mapping[str, Any]


def read(
    source: Any,
    options: DatasetOptions,
    required: RequiredContent,
    skipped: SkippedRows,
    splits: Sequence[str] = TRAINING,
) -> Data:
    """Read a source into examples. Broken rows are added to `skipped`, and a whole file's fault is raised."""
    data = Data()
    for table in tables(source, options, splits):
        rows = _sound_rows(table, data, skipped)
        head = list(islice(rows, LAYOUT_ROWS))
        if not head:
            continue
        layout, mapping = _recognised(table.name, [row.fields for row in head], options, required)
        data.layouts[table.name] = layout
        examples = []
        for row in chain(head, rows):
            try:
                example = to_example(layout, mapping.extended(row.fields), required, table.name, row.number)
            except BadRow as problem:
                skipped.add(problem, table.name, row.number)
                continue
            except AmbiguousWinner as problem:
                raise UserError(f"{table.name}, row {row.number}: {problem}") from None
            spellings = tuple(str(name) for name in row.original if column_name(name) != name)
            examples.append(replace(example, spellings=spellings) if spellings else example)
            if required == "replies":
                data.originals.append(row.original)
        data.examples += gather_by_prompt(examples, layout, required, skipped)
    if not data.examples:
        skipped.check()
        missing = "rows that are not broken" if skipped.broken else "rows"
        raise UserError(f"{describe(source)} has no {missing}.")
    return data


def _recognised(
    file: str, rows: list[Row], options: DatasetOptions, required: RequiredContent
) -> tuple[Layout, ColumnMapping]:
    mapping = column_mapping(file, rows, options)
    try:
        layout = recognise(file, rows, mapping, options.winner_values, required)
    except UserError:
        if advice := advice_on_nested_fields(file, rows, options, required):
            raise UserError(advice) from None
        raise
    if required in ("preferences", "anything"):  # no reward function runs, so a name that nothing uses may be a slip
        used = {*layout.fields.values(), *ROLES, *TOOL_KEYS}
        for name in options.columns:
            if column_name(name) not in used:
                say(f"--columns: only reward functions see {name}, which is none of the fields {', '.join(ROLES)}.")
    return layout, mapping


def describe(source: Any) -> str:
    """Return a name for the source that can begin a sentence."""
    names = [source] if isinstance(source, str) else source
    return ", ".join(names) if isinstance(names, list) and names and isinstance(names[0], str) else "The data"


def _sound_rows(table: Table, data: Data, skipped: SkippedRows) -> Iterator[_SoundRow]:
    """Yield the rows that are objects within the limits, and count every row in `data`."""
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
            yield _SoundRow(place, row, original)


def _plain(value: Any) -> Any:
    """Undo two habits of pandas, which holds lists as arrays, and a missing value as NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value
