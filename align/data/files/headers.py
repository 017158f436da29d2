"""Whether a table's first row is a header, when --columns gives positions and the row has no names that we know."""

import re
from collections.abc import Sequence

from align.data.layouts.columns import KNOWN, column_name
from align.data.layouts.marks import are_words

_NAME = re.compile(r"#?[^\W\d][\w/()#-]*([ .][\w/()#-]+){0,3}")  # a few words, and no sentence
_HEADER_WORDS = frozenset(
    {word for name in KNOWN for word in name.split("_") if len(word) > 3}
    | {"q", "a", "b", "good", "bad", "better", "worse", "best", "worst", "old", "new", "loser", "option", "message"}
)


def is_header(first: Sequence[str], below: Sequence[Sequence[str]], used: Sequence[int]) -> bool | None:
    """Return whether `first` is a header, or None if that cannot be told. `used` indexes the cells in --columns."""
    cells = [cell.strip() for cell in first]
    if not used:
        return False
    if cells == [str(index) for index in range(len(cells))]:  # as pandas numbers its columns
        return True
    rows = [row for row in below if row != first]  # a header comes again where files were joined
    columns = [
        [row[index].strip() for row in rows if index < len(row) and row[index].strip()] for index in range(len(cells))
    ]
    over_numbers = [cell for cell, column in zip(cells, columns, strict=True) if cell and _are_numbers(column)]
    if not are_words(over_numbers):
        return False
    if any(_shape(cells[index]) in map(_shape, columns[index]) for index in used):
        return False  # a header is not among its own column's values
    names = [cells[index] for index in used if _NAME.fullmatch(cells[index])]
    usual = [name for name in names if _HEADER_WORDS.intersection(column_name(name).split("_"))]
    if len(names) == len(used):
        return True if over_numbers or len(usual) == len(used) else None
    is_doubtful = 2 * len(usual) > len(used) or bool(over_numbers and names)
    return None if is_doubtful else False


def _are_numbers(column: Sequence[str]) -> bool:
    return bool(column) and not any(are_words([cell]) for cell in column)


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)
