"""Lists of replies in one row, and the scores or ranks that order them."""

from statistics import fmean
from typing import Any, NamedTuple

from align.data.layouts import verdicts
from align.data.layouts.columns import ROLES, column_name
from align.data.layouts.conversations import as_list, as_text
from align.data.layouts.layout import Layout, Row
from align.data.layouts.marks import is_blank
from align.data.skipped import BadRow
from align.records import Preference, Text

MAX_REPLIES = 256  # to one prompt; every two of them make a pair

_UNRATED = ("n_a", "na", "none")


class _Rated(NamedTuple):
    reply: Any
    value: float
    is_rank: bool


def list_in(row: Row, column: str) -> list[Any]:
    """Return the list in a row's column. Raise `BadRow` if there is none, or if it is empty or too long."""
    items = as_list(row.get(column))
    if not items:
        raise BadRow(f"{column} is not a list with something in it")
    if len(items) > MAX_REPLIES:
        raise BadRow(f"{column} is over the limit of {MAX_REPLIES} replies")
    return items


def scored_list(layout: Layout, row: Row) -> tuple[list[Text], list[float], tuple[Preference, ...]]:
    """Return replies, their scores and their pairs: from two lists side by side, or from one list of records.

    A reply that nobody rated is in no pair. Ranks order the replies, and are not scores.
    """
    fields = layout.fields
    items = list_in(row, fields["replies"])
    if role := next((role for role in ("scores", "ranks") if role in fields), None):
        values = list_in(row, fields[role])
        if len(values) != len(items):
            raise BadRow(f"{fields[role]} and {fields['replies']} differ in length")
        rated = [
            _Rated(item, verdicts.as_number(value, fields[role]), is_rank=role == "ranks")
            for item, value in zip(items, values, strict=True)
        ]
    else:
        rated = [found for item in items if (found := _rated_record(item, fields["replies"]))]
    replies = [as_text(each.reply, fields["replies"]) for each in rated]
    merits = [-each.value if each.is_rank else each.value for each in rated]
    scores = [] if any(each.is_rank for each in rated) else merits
    return replies, scores, verdicts.pairs_by_score(merits)


def _rated_record(item: Any, column: str) -> _Rated | None:
    """Return a record's reply with its score, its rank or its mean rating, or None if nobody rated it."""
    record = _named(item)
    text = next((name for name in (*ROLES["response"], "content", "text") if name in record), None)
    own = [(name, record[name]) for name in (*ROLES["score"], "rank") if name in record]
    aspects = _aspect_ratings(record)
    if text is None or not (own or aspects):
        raise BadRow(f"each of {column} needs a response, and a score, a rank or ratings by aspect")
    for name, value in own:
        if _is_rating(value):
            return _Rated(record[text], verdicts.as_number(value, name), is_rank=name == "rank")
    ratings = [verdicts.as_number(value, f"a rating in {column}") for value in aspects if _is_rating(value)]
    return _Rated(record[text], round(fmean(ratings), 2), is_rank=False) if ratings else None


def _aspect_ratings(record: Row) -> list[Any]:
    """Return the ratings under `annotations` or the like. An aspect has one, a record, or a list of records."""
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
