"""Which of a reply's tokens are trained: those that the assistant wrote, not the template's, a tool's or a user's."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

from align.data.rendering.templates import ReplyText


def trained_tokens(tokenizer: Any, rendering: ReplyText, count: int) -> Sequence[int]:
    """Return a mask over the text's last `count` tokens: 1 for each that overlaps a trained span."""
    mask = array("b")
    if count == 0:
        return mask
    encoding = tokenizer(rendering.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans = iter(rendering.spans)
    no_span = (math.inf, math.inf)
    span_start, span_end = next(spans, no_span)
    for start, end in encoding["offset_mapping"][-count:]:
        end = max(end, start + 1)  # some tokenizers trim a token's spaces from its offsets, and may leave nothing
        while span_end <= start:
            span_start, span_end = next(spans, no_span)
        mask.append(end > span_start)
    return mask
