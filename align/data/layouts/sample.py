"""A table's first rows, and the roles that its columns have been given so far."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from align.data.layouts.columns import column_names
from align.data.layouts.conversations import as_text, is_turn
from align.data.layouts.layout import Row
from align.data.layouts.mapping import children
from align.data.layouts.marks import is_blank
from align.data.skipped import BadRow
from align.records import Text


class TableSample:
    """`roles` are the columns that --columns gives to each role. They come before any that is recognised."""

    def __init__(self, file: str, rows: list[Row], roles: dict[str, list[str]]) -> None:
        self.file = file
        self.rows = rows
        self.columns = column_names(rows)
        self.mapped = {role: names for role, names in roles.items() if names}
        self.disabled = set(roles) - set(self.mapped)  # by --columns ROLE=none
        self.fields = {role: names[0] for role, names in self.mapped.items()}  # each role's column
        taken = {name for names in self.mapped.values() for name in names}
        self.unassigned = [name for name in self.columns if name not in taken]

    def assign(self, role: str, candidates: Sequence[str]) -> None:
        """Give the role the first candidate column that has no role, unless it has a column or is disabled."""
        if role in self.fields or role in self.disabled:
            return
        if column := next((name for name in candidates if name in self.unassigned), None):
            self.fields[role] = column
            self.unassigned.remove(column)

    def values(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows if row.get(column) is not None]

    def filled(self, column: str) -> list[Any]:
        return [value for value in self.values(column) if not is_blank(value)]

    def texts(self, column: str) -> list[Text]:
        """Return those of a column's values that are words or messages."""
        texts = []
        for value in self.values(column):
            with suppress(BadRow):
                texts.append(as_text(value, column))
        return [text for text in texts if text and not str(text).isdecimal()]

    def has_turns(self, column: str) -> bool:
        return any(is_turn(item) for value in self.values(column) for item in children(value).values())
