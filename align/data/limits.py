"""How large and how deep a row may be. Both limits are far above any real example."""

from typing import Any

from align.data.skipped import BadRow

MAX_CHARACTERS = 2_000_000
MAX_DEPTH = 32

TOO_LARGE = f"it is over the limit of {MAX_CHARACTERS:,} characters a row"
TOO_DEEP = f"it is nested over the limit of {MAX_DEPTH} levels"


def check_row(row: Any) -> None:
    """Raise `BadRow` if the row is too large, is nested too deeply, or holds something that is not text."""
    size = 0
    level = [row]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            size += 1
            if isinstance(value, str):
                size += len(value)
                if not value.isascii():
                    _check_text(value)
            elif isinstance(value, dict):
                below += value.values()
            elif isinstance(value, list | tuple):
                below += value
            if size + len(below) > MAX_CHARACTERS:
                raise BadRow(TOO_LARGE)
        if not below:
            return
        level = below
    raise BadRow(TOO_DEEP)


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("it holds half of a surrogate pair, which is not text") from None
