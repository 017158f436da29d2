"""Which of a reply's tokens are trained: those that the assistant wrote, not the template's, a tool's or a user's."""

from array import array
from collections.abc import Sequence
from typing import Any

from align.data.rendering.templates import ReplyText


def trained_tokens(tokenizer: Any, rendering: ReplyText, count: int) -> Sequence[int]:
    """1 or 0 for each of the text's last `count` tokens. One that a trained span has any part of is trained."""
    offsets = tokenizer(rendering.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans, trained = list(reversed(rendering.spans)), array("b")
    for left, right in offsets["offset_mapping"][-count:] if count else ():
        right = max(right, left + 1)  # some tokenizers trim a token's spaces from its offsets, and may leave nothing
        while spans and spans[-1][1] <= left:
            spans.pop()
        trained.append(bool(spans) and right > spans[-1][0])
    return trained
