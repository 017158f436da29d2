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
MANY_TEXTS = 256  # for fewer, it is not worth finding out whether the cache can be used
MOST_WORDS = 500_000  # remembered at a time

_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_KNOWN_SPLITS = [{"Regex": _SPLIT % digits} for digits in (r"\p{N}", r"\p{N}{1,3}")]


class CachedTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._known: dict[str, bytes] = {}

    def __call__(self, texts: Sequence[str]) -> list["array[int]"]:
        """Return each text's ids, with no special tokens put around them."""
        is_worth_caching = bool(self._known) or len(texts) >= MANY_TEXTS
        if not is_worth_caching or not self.splits_at_spaces:
            return self._whole(texts)
        if len(self._known) > MOST_WORDS:
            self._known.clear()
        split_texts = [WORDS.findall(text) for text in texts]
        try:
            return self._from_cache(split_texts)
        except KeyError:
            new_words = list(set().union(*split_texts).difference(self._known))
            self._known.update(zip(new_words, map(bytes, self._whole(new_words)), strict=True))
        return self._from_cache(split_texts)

    def _from_cache(self, split_texts: list[list[str]]) -> list["array[int]"]:
        return [array("i", b"".join(map(self._known.__getitem__, words))) for words in split_texts]

    def _whole(self, texts: Sequence[str]) -> list["array[int]"]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
        found = self.tokenizer(list(texts), verbose=False, **options)["input_ids"] if texts else []
        return [array("i", ids) for ids in found]

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether the tokenizer is sure to give a text the same ids as it gives the text's words one by one."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            return False
        config = json.loads(self.tokenizer.backend_tokenizer.to_str())
        pre_tokenizer = config["pre_tokenizer"] or {}
        steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
        return (
            any(map(_is_known_split, steps))
            and all(_is_known_split(step) or step.get("type") in ("ByteLevel", "Digits") for step in steps)
            and not any(step.get("add_prefix_space") for step in steps)
            and config["normalizer"] in (None, {"type": "NFC"})
            and not config["model"].get("dropout")
            and not any(map(_depends_on_a_space, config["added_tokens"]))
        )


def _is_known_split(step: dict[str, Any]) -> bool:
    if step.get("type") == "ByteLevel":
        return step["use_regex"]
    return step.get("pattern") in _KNOWN_SPLITS and step["behavior"] == "Isolated"


def _depends_on_a_space(added_token: dict[str, Any]) -> bool:
    return bool(added_token["rstrip"] or added_token["single_word"] or re.search(r"\S ", added_token["content"]))
