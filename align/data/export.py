"""Examples as the rows that TRL reads too."""

from collections.abc import Iterator, Sequence
from typing import Any

from align.data.layouts.verdicts import TIE
from align.records import Example, Preference, Text, as_messages


def text_fields(prompt: Text, conversational: bool, **replies: Text) -> dict[str, Any]:
    """Return a row's prompt and replies. A column must have one type, so if `conversational`, all are messages."""
    if not conversational:
        return {"prompt": prompt, **replies}
    return {"prompt": as_messages(prompt, "user")} | {
        name: as_messages(text, "assistant") for name, text in replies.items()
    }


def standard_rows(examples: Sequence[Example]) -> Iterator[dict[str, Any]]:
    """Yield a row for each pair with a winner, and for each example that has no pairs.

    A tie has no row, because other readers would take it for a win.
    """
    texts = (text for example in examples for text in (example.prompt, *example.replies))
    conversational = not all(isinstance(text, str) for text in texts)
    wins = [pair for example in examples for pair in example.preferences if pair.probability != TIE]
    has_soft_labels = any(pair.probability != 1 for pair in wins)
    has_margins = any(pair.margin for pair in wins)
    for example in examples:
        tools = {"tools": example.columns["tools"]} if example.columns.get("tools") else {}
        if not example.preferences:
            completion = {"completion": example.replies[0]} if example.replies else {}
            yield text_fields(example.prompt, conversational, **completion) | tools
        for pair in map(_winner_first, example.preferences):
            chosen, rejected = example.replies[pair.chosen], example.replies[pair.rejected]
            row = text_fields(example.prompt, conversational, chosen=chosen, rejected=rejected)
            if pair.probability == TIE or row["chosen"] == row["rejected"]:
                continue
            if has_soft_labels:
                row["probability"] = float(pair.probability)
            if has_margins:
                row["margin"] = float(pair.margin)
            yield row | tools


def _winner_first(pair: Preference) -> Preference:
    if pair.probability >= TIE:
        return pair
    return Preference(pair.rejected, pair.chosen, 1 - pair.probability, -pair.margin)
