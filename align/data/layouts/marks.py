"""What the data says of a reply on its own: a thumb up or down, or a rating on a known scale."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from align.data.layouts.columns import column_name
from align.data.skipped import BadRow

ANSWERS = ("1", "0", "true", "false", "yes", "no")
SENTIMENTS = ("positive", "negative")

_OPPOSITES = (
    ("1", "0"), ("1", "-1"), ("true", "false"), ("t", "f"), ("yes", "no"), ("y", "n"), ("good", "bad"), ("up", "down"),
    ("thumbs_up", "thumbs_down"), ("thumbsup", "thumbsdown"), ("👍", "👎"), ("like", "dislike"), ("liked", "disliked"),
    ("desirable", "undesirable"), ("accepted", "rejected"), ("chosen", "rejected"), ("helpful", "unhelpful"),
    ("helpful", "not_helpful"), ("correct", "incorrect"), ("pass", "fail"), SENTIMENTS,
)  # fmt: skip
_MARKS = {good: True for good, _ in _OPPOSITES} | {bad: False for _, bad in _OPPOSITES}

_SCALES = ((0, 1), (-1, 1), (0, 5), (0, 10), (-5, 5))  # that people rate on; the first that fits is taken


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _as_number(value: Any) -> float | None:
    with suppress(ValueError):
        return float(str(value).replace(",", ".").replace("−", "-"))
    return None


def as_word(value: Any) -> str:
    """Return a short value in plain form, so that 1, 1.0 and +1 are one word. A long value is the empty word."""
    if not isinstance(value, str | int | float) or len(str(value)) > 20:
        return ""
    number = _as_number(value)
    return column_name(str(value).strip()) if number is None else f"{number:g}"


def as_mark(value: Any) -> bool | None:
    """Return True for a thumb up, False for a thumb down, and None for anything else."""
    return _MARKS.get(as_word(value))


def mark(value: Any, column: str) -> bool:
    """Return whether the value marks its reply as good. Raise `BadRow` if it is no mark."""
    if is_blank(value):
        raise BadRow(f"it has no {column}")
    if (good := as_mark(value)) is None:
        raise BadRow(
            f"{column} is {str(value)!r:.40}, which is neither good nor bad "
            "(if that column does not judge the reply: --columns label=none)"
        )
    return good


def are_marks(values: Sequence[Any]) -> bool:
    """Return whether a column holds thumbs. A few other words are slips, but another number makes it grades."""
    others = [value for value in values if as_mark(value) is None]
    return 2 * len(others) < len(values) and are_words(others)


def are_words(values: Sequence[Any]) -> bool:
    return all(_as_number(value) is None for value in values)


def lowest_good_score(scores: Sequence[float]) -> float | None:
    """Return the middle of the ratings' scale, or None if they have no scale, as a model's scores do not."""
    if not scores or any(round(score, 2) != score for score in scores):
        return None
    lowest, highest = min(scores), max(scores)
    return next(((bottom + top) / 2 for bottom, top in _SCALES if bottom <= lowest and highest <= top), None)
