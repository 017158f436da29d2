"""Rows that each judge one reply, gathered by prompt so that the replies can be compared."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from align.data.layouts.layout import Layout, RequiredContent
from align.data.layouts.lists import MAX_REPLIES
from align.data.layouts.marks import lowest_good_score
from align.data.layouts.verdicts import pairs_by_score
from align.data.skipped import SkippedRows, Unusable
from align.errors import UserError
from align.records import Example, Preference, Text, as_messages


def gather_by_prompt(
    examples: list[Example], layout: Layout, required: RequiredContent, skipped: SkippedRows
) -> list[Example]:
    """Return a table's examples, with rows that each judge one reply joined if they are to be compared."""
    if layout.kind == "marked" and required == "preferences":
        return _good_against_bad(examples, layout.fields["label"], skipped)
    if layout.kind in ("scored", "scored list") and required == "anything":
        examples = _marked_by_score(examples)
    if layout.kind == "scored" and required in ("preferences", "anything"):
        joined = [_joined(rows) for rows in _by_prompt(examples)]
        return [replace(example, preferences=pairs_by_score(example.scores)) for example in joined]
    return examples


def _marked_by_score(examples: list[Example]) -> list[Example]:
    """Mark each reply that has no mark by its rating: bad in the lower half of the scale, and else good."""
    middle = lowest_good_score([score for example in examples for score in example.scores])
    if middle is None:
        return examples
    return [
        replace(example, marks=example.marks or tuple(score >= middle for score in example.scores))
        for example in examples
    ]


def _good_against_bad(examples: list[Example], column: str, skipped: SkippedRows) -> list[Example]:
    """Pair each good reply with each bad reply to the same prompt."""
    compared = []
    for rows in _by_prompt(examples):
        example = _joined(rows)
        good = [place for place, mark in enumerate(example.marks) if mark]
        bad = [place for place, mark in enumerate(example.marks) if not mark]
        if good and bad:
            pairs = tuple(Preference(chosen, rejected) for chosen, rejected in product(good, bad))
            compared.append(replace(example, preferences=pairs, marks=()))
        else:
            for row in rows:
                skipped.add(Unusable("its prompt does not have both a good and a bad reply"), row.file, row.row)
    if examples and not compared:
        raise UserError(
            f"{examples[0].file}: {column} marks single replies as good or bad, and no prompt has one of each, "
            "so there are no pairs to learn from. align sft imitates the good replies."
        )
    return compared


def _by_prompt(examples: Sequence[Example]) -> Iterator[list[Example]]:
    by_prompt: dict[bytes, list[Example]] = {}
    for example in examples:
        by_prompt.setdefault(digest(example.prompt, "user"), []).append(example)
    for same in by_prompt.values():
        for start in range(0, len(same), MAX_REPLIES):
            yield same[start : start + MAX_REPLIES]


def _joined(rows: Sequence[Example]) -> Example:
    """Return one example with the replies of all these rows, and the file and row number of the first."""
    return replace(
        rows[0],
        replies=tuple(reply for row in rows for reply in row.replies),
        scores=tuple(score for row in rows for score in row.scores),
        marks=tuple(mark for row in rows for mark in row.marks),
    )


def digest(text: Text, role: str) -> bytes:
    """Return a hash of the text, which is equal for a bare string and the one turn that it stands for."""
    turns = [
        f"{turn['role']}\0{turn['content']}" if len(turn) == 2 else json.dumps(turn, sort_keys=True, default=str)
        for turn in as_messages(text, role)
    ]
    return hashlib.sha256("\1".join(turns).encode()).digest()[:16]
