"""From sampled ids to text, a piece for each token. The pieces always join to the text."""

from collections.abc import Sequence
from typing import Any

from align.data.rendering.reasoning import END_THINK, THINK
from align.data.rendering.turn_format import THINK_TAGS, Delimiters
from align.records import Ids
from align.system.prefixes import shared_length

BROKEN = "\ufffd"  # what part of a character decodes to


class Decoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._word = tokenizer("a", add_special_tokens=False)["input_ids"]
        self._word_size = len(self.text(self._word))
        self._known: dict[int, str] = {}

    def text(self, ids: Ids) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _continuation(self, ids: Ids) -> str:
        """Decode ids as if a word came before them, since some tokenizers drop a space at the start of a text."""
        return self.text([*self._word, *ids])[self._word_size :]

    def pieces(self, ids: Ids) -> list[str]:
        """Return each token's text. A character that spans several tokens belongs to the last of them."""
        self._known |= {token: self._continuation([token]) for token in set(ids) - self._known.keys()}
        text = self._continuation(ids)
        pieces = [self._known[token] for token in ids]
        return pieces if BROKEN not in text and "".join(pieces) == text else self._aligned(ids, text)

    def _aligned(self, ids: Ids, text: str) -> list[str]:
        """Give each token what it adds to the part of the text that the tokens before it decode to."""
        pieces = []
        first = 0  # the first token that is not yet part of a whole character
        start = 0  # where that token starts in the text
        end = 0  # how much of the text has been given out
        for place, token in enumerate(ids):
            run = self._known[token] if place == first else self._continuation(ids[first : place + 1])
            whole = start + shared_length([run, text[start : start + len(run)]])
            pieces.append(text[end:whole])
            end = max(end, whole)
            if whole == start + len(run) and not run.endswith(BROKEN):
                first, start = place + 1, end
        if pieces:
            pieces[-1] += text[end:]
        return pieces


def with_think_tags(
    pieces: list[str], prompt: str, reasoning: Delimiters, answer: Delimiters, ended: bool
) -> list[str]:
    """Return a reply's pieces with any reasoning between `<think>` tags, and without the delimiters of its answer.

    `prompt` is the end of the prompt, which may have opened the reasoning. A delimiter that the reply stops inside
    is left out, so that the text of a reply that is still being sampled only ever grows.
    """
    if "".join(pieces).startswith(" "):
        pieces = _replaced(pieces, 0, 1, "")
    opening, closing = reasoning.opening.strip(), reasoning.closing.strip()
    opened = prompt.rstrip().endswith(opening)
    start = 0  # of the answer
    if opened:
        pieces = _replaced(pieces, 0, 0, THINK + prompt[len(prompt.rstrip()) :])
    if reasoning != THINK_TAGS:
        text = "".join(pieces)
        if not ended and opening.startswith(text) and not answer.opening.strip().startswith(text):
            return [""] * len(pieces)
        if text.startswith(opening):
            pieces = _replaced(pieces, 0, len(opening), THINK)
            opened = True
        if opened:
            text = "".join(pieces)
            if (start := text.find(closing)) < 0:
                return _without_end(pieces, closing, whole=False)
            pieces = _replaced(pieces, start, start + len(closing), END_THINK)
            start += len(END_THINK)
    rest = "".join(pieces)[start:]
    for delimiter in (answer.opening, answer.opening.lstrip()):
        if rest.startswith(delimiter) or (not ended and delimiter.startswith(rest)):
            pieces = _replaced(pieces, start, start + min(len(delimiter), len(rest)), "")
            break
    return _without_end(pieces, answer.closing, whole=ended)


def _without_end(pieces: list[str], delimiter: str, whole: bool) -> list[str]:
    """Remove the delimiter that the text ends in or, unless that must be `whole`, the beginning of it."""
    text = "".join(pieces)
    sizes = [len(delimiter)] if whole else range(len(delimiter), 0, -1)
    size = next((size for size in sizes if text.endswith(delimiter[:size])), 0)
    return _replaced(pieces, len(text) - size, len(text), "")


def _replaced(pieces: Sequence[str], start: int, end: int, new: str) -> list[str]:
    """Replace a span of the pieces' characters. The new text goes to the piece in which the span ends."""
    if start == end and not new:
        return list(pieces)
    result = []
    left = 0
    for piece in pieces:
        right = left + len(piece)
        inserted = ""
        if right >= end:
            inserted = new
            new = ""
        result.append(piece[: max(0, start - left)] + inserted + piece[max(0, end - left) :])
        left = right
    return result
