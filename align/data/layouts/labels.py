"""Finding the column that marks each row's one reply as good or bad, and telling it from a task's own labels."""

from contextlib import suppress

from align.data.layouts.columns import MAYBE_LABELS, ROLES
from align.data.layouts.conversations import as_text
from align.data.layouts.layout import RequiredContent
from align.data.layouts.marks import ANSWERS, SENTIMENTS, are_marks, are_words, as_mark, as_word
from align.data.layouts.roles import winner_columns
from align.data.layouts.sample import TableSample
from align.data.skipped import BadRow
from align.errors import UserError
from align.records import last_said

_LABEL_NAMES = (*ROLES["label"], *MAYBE_LABELS)


def assign_label(table: TableSample, required: RequiredContent) -> None:
    """Give the role `label` to the column of marks, if there is one. Raise `UserError` if a column may be either."""
    fields = table.fields
    if "label" in fields or "label" in table.disabled:
        return
    if "score" in fields:
        scores = table.filled(fields["score"])
        may_be_thumbs = are_words(scores) or fields["score"] in _LABEL_NAMES
        if may_be_thumbs and are_marks(scores):
            fields["label"] = fields.pop("score")
            return
        if required == "preferences":
            return
    taken = {name for role, name in fields.items() if role != "winner"}
    candidates = [name for name in (*winner_columns(table), *MAYBE_LABELS) if name not in taken]
    label = next((name for name in candidates if _may_mark_replies(table, name)), None)
    if label is None:
        return
    words = _replies_and_labels(table, label)
    are_answers = all(reply in ANSWERS and as_mark(reply) == as_mark(word) for reply, word in words)
    are_classes = "score" in fields and not are_words(table.filled(label))  # as when sampled from labelled texts
    if are_answers or are_classes:
        raise UserError(
            f"{table.file}: {label} may mark each reply as good or bad, or may say something else, such as the "
            f"right answer. If it marks them, add --columns label={label}. If not, add --columns label=none."
        )
    fields["label"] = label


def late_labels(table: TableSample) -> frozenset[str]:
    """Return the columns that the first rows leave empty, and that may mark the reply of a later row."""
    if "label" in table.disabled:
        return frozenset()
    return frozenset(name for name in _LABEL_NAMES if not table.filled(name))


def _may_mark_replies(table: TableSample, column: str) -> bool:
    """Return whether a column holds marks. A classification task's labels are sentiments, or repeat the replies."""
    if not are_marks(table.filled(column)):
        return False
    words = _replies_and_labels(table, column)
    is_sentiment = column in ("label", "labels") and any(word in SENTIMENTS for _, word in words)
    return not is_sentiment and any(reply != word for reply, word in words)


def _replies_and_labels(table: TableSample, column: str) -> list[tuple[str, str]]:
    """Return each row's reply and its value in this column, as plain words."""
    reply_column = table.fields.get("response") or table.fields["prompt"]
    words = []
    for row in table.rows:
        with suppress(BadRow):
            reply = last_said(as_text(row.get(reply_column), reply_column), "assistant")
            words.append((as_word(reply), as_word(row.get(column))))
    return words
