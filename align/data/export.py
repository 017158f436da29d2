"""Examples as the rows that TRL reads too."""

from collections.abc import Iterator, Sequence
from typing import Any

from align.data.layouts.verdicts import TIE
from align.records import Example, Text, as_messages


def text_fields(prompt: Text, conversational: bool, **replies: Text) -> dict[str, Any]:
    """A column must have one type, so where any row has messages, all do."""
    if not conversational:
        return {"prompt": prompt, **replies}
    return {"prompt": as_messages(prompt, "user")} | {
        name: as_messages(text, "assistant") for name, text in replies.items()
    }


def standard_rows(examples: Sequence[Example]) -> Iterator[dict[str, Any]]:
    """A row for each pair with a winner. A tie has no row, because other readers would take it for a win."""
    conversational = not all(isinstance(text, str) for e in examples for text in (e.prompt, *e.replies))
    preferences = [
        preference for example in examples for preference in example.preferences if preference.probability != TIE
    ]
    soft, margins = any(p.probability != 1 for p in preferences), any(p.margin for p in preferences)
    for example in examples:
        tools = {"tools": example.columns["tools"]} if example.columns.get("tools") else {}
        if not example.preferences:
            completion = {"completion": example.replies[0]} if example.replies else {}
            yield text_fields(example.prompt, conversational, **completion) | tools
        for chosen, rejected, probability, margin in example.preferences:
            if probability < TIE:
                chosen, rejected, probability, margin = rejected, chosen, 1 - probability, -margin
            row = text_fields(
                example.prompt, conversational, chosen=example.replies[chosen], rejected=example.replies[rejected]
            )
            if probability != TIE and row["chosen"] != row["rejected"]:
                yield (
                    row
                    | ({"probability": float(probability)} if soft else {})
                    | ({"margin": float(margin)} if margins else {})
                    | tools
                )
