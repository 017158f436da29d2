"""How much of their beginning some texts, or lists of tokens, have in common."""

from collections.abc import Sequence
from typing import Any


def shared_length(sequences: Sequence[Any]) -> int:
    """Return the length of the longest prefix that all the sequences have."""
    first, last = min(sequences), max(sequences)  # what these two share, all between them share
    return next((place for place, item in enumerate(first) if item != last[place]), len(first))
