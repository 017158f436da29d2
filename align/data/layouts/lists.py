"""Lists of replies in one row, and the scores or ranks that order them."""

from statistics import fmean
from typing import Any

from align.data.layouts import verdicts
from align.data.layouts.columns import ROLES, column_name
from align.data.layouts.conversations import as_list, as_text
from align.data.layouts.layout import Layout, Row
from align.data.layouts.marks import is_blank
from align.data.skipped import BadRow
from align.records import Preference, Text

MAX_REPLIES = 256  # to one prompt; every two of them make a pair

_UNRATED = ("n_a", "na", "none")


def listed(row: Row, column: str) -> list[Any]:
    if not (items := as_list(row.get(column))):
        raise BadRow(f"{column} is not a list with something in it")
    if len(items) > MAX_REPLIES:
        raise BadRow(f"{column} is over the limit of {MAX_REPLIES} replies")
    return items


def scored_list(layout: Layout, row: Row) -> tuple[list[Text], list[float], tuple[Preference, ...]]:
    """Replies, their scores and their pairs: from two lists side by side, or from one list of records.

    A reply that nobody rated is in no pair. Ranks order the replies, and are not scores.
    """
    fields, items = layout.fields, listed(row, layout.fields["replies"])
    if role := next((role for role in ("scores", "ranks") if role in fields), None):
        if len(given := listed(row, fields[role])) != len(items):
            raise BadRow(f"{fields[role]} and {fields['replies']} differ in length")
        rated = [
            (item, verdicts.number(each, fields[role]), role == "ranks")
            for item, each in zip(items, given, strict=True)
        ]
    else:
        rated = [found for item in items if (found := _rated_record(item, fields["replies"]))]
    replies = [as_text(text, fields["replies"]) for text, _, _ in rated]
    order = [-value if is_rank else value for _, value, is_rank in rated]
    return replies, [] if any(is_rank for _, _, is_rank in rated) else order, verdicts.by_score(order)


def _rated_record(item: Any, column: str) -> tuple[Any, float, bool] | None:
    """A record's reply, its number, and whether that is a rank. Ratings by aspect give their mean."""
    record = _named(item)
    text = next((name for name in (*ROLES["response"], "content", "text") if name in record), None)
    own = [(name, record[name]) for name in (*ROLES["score"], "rank") if name in record]
    aspects = _aspect_ratings(record)
    if text is None or not (own or aspects):
        raise BadRow(f"each of {column} needs a response, and a score, a rank or ratings by aspect")
    for name, value in own:
        if _is_rating(value):
            return record[text], verdicts.number(value, name), name == "rank"
    ratings = [verdicts.number(value, f"a rating in {column}") for value in aspects if _is_rating(value)]
    return (record[text], round(fmean(ratings), 2), False) if ratings else None


def _aspect_ratings(record: Row) -> list[Any]:
    """Under `annotations` or the like, each aspect has a rating, a record with one, or a list of such records."""
    ratings = []
    for name in ("annotations", *ROLES["scores"]):
        for aspect in _named(record.get(name)).values():
            for entry in aspect if isinstance(aspect, list) else [aspect]:
                if isinstance(entry, dict):
                    ratings += [value for key, value in _named(entry).items() if key in ("rating", "score")]
                elif name != "annotations" or isinstance(entry, int | float):
                    ratings.append(entry)
    return ratings


def _is_rating(value: Any) -> bool:
    return not is_blank(value) and column_name(str(value)) not in _UNRATED


def _named(value: Any) -> Row:
    return {column_name(name): item for name, item in value.items()} if isinstance(value, dict) else {}
