"""From texts to token ids, a word at a time where that is sure to give the same ids.

Most of a byte-level tokenizer's time goes into splitting text and tracking offsets, and most words have been seen
before. In the patterns of GPT-2, Llama 3 and Qwen, no match runs from a character that is not white space into a space,
and none looks behind. So a text cut at those places tokenises as its pieces do.
"""

import json
import re
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

WORDS = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s++")
MANY_TEXTS = 256  # fewer are not worth finding out
MOST_WORDS = 500_000  # remembered at a time

_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_KNOWN_SPLITS = [{"Regex": _SPLIT % digits} for digits in (r"\p{N}", r"\p{N}{1,3}")]


class Tokenising:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._known: dict[str, bytes] = {}

    def __call__(self, texts: Sequence[str]) -> list["array[int]"]:
        """With no special tokens put around them."""
        if not (self._known or len(texts) >= MANY_TEXTS) or not self.splits_at_spaces:
            return self._whole(texts)
        if len(self._known) > MOST_WORDS:
            self._known.clear()
        known, pieces = self._known, [WORDS.findall(text) for text in texts]
        try:
            return [array("i", b"".join(map(known.__getitem__, words))) for words in pieces]
        except KeyError:
            new = list(set().union(*pieces).difference(known))
            known.update(zip(new, map(bytes, self._whole(new)), strict=True))
        return [array("i", b"".join(map(known.__getitem__, words))) for words in pieces]

    def _whole(self, texts: Sequence[str]) -> list["array[int]"]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
        found = self.tokenizer(list(texts), verbose=False, **options)["input_ids"] if texts else []
        return [array("i", ids) for ids in found]

    @cached_property
    def splits_at_spaces(self) -> bool:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            return False
        described = json.loads(self.tokenizer.backend_tokenizer.to_str())
        first = described["pre_tokenizer"] or {}
        steps = first.get("pretokenizers", [first])
        splitting = [
            (step.get("type") == "ByteLevel" and step["use_regex"])
            or (step.get("pattern") in _KNOWN_SPLITS and step["behavior"] == "Isolated")
            for step in steps
        ]
        return (
            any(splitting)
            and all(
                splits or step.get("type") in ("ByteLevel", "Digits")
                for splits, step in zip(splitting, steps, strict=True)
            )
            and not any(step.get("add_prefix_space") for step in steps)
            and described["normalizer"] in (None, {"type": "NFC"})
            and not described["model"].get("dropout")
            and not any(
                token["rstrip"] or token["single_word"] or re.search(r"\S ", token["content"])
                for token in described["added_tokens"]
            )
        )
