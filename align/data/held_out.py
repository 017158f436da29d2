"""Which prompts are held out: by a hash of their words, so that every command holds out the same ones."""

import hashlib
from collections.abc import Sequence
from itertools import compress
from typing import TypeVar

from align.data.files.sources import HELD_OUT
from align.data.layouts.layout import RequiredContent
from align.data.prepare import Comparison, Prompt
from align.data.reading import read
from align.data.skipped import SkippedRows, Unusable
from align.options.shared import LanguageTraining, is_none
from align.records import Example, as_messages

Held = TypeVar("Held", Prompt, Comparison)


def prompt_hash(example: Example) -> float:
    """A number in [0, 1) that depends on the prompt's words alone: not on its layout, spacing or system message."""
    turns = [turn for turn in as_messages(example.prompt, "user") if turn["role"] != "system"]
    texts = [turn["content"].strip() for turn in turns]
    if not any(texts):  # with no prompt, only the replies tell rows apart
        texts = sorted(str(turn["content"]) for reply in example.replies for turn in as_messages(reply, "assistant"))
    return int.from_bytes(hashlib.blake2b("\0".join(texts).encode(), digest_size=6).digest()) / 2**48


def read_splits(
    options: LanguageTraining, need: RequiredContent, skipped: SkippedRows
) -> tuple[list[Example], list[Example]]:
    """Training and held-out examples, which share no prompt. The held-out ones come in the order of their hashes."""
    examples = read(options.data, options, need, skipped).examples
    if is_none(options.eval_data):
        return examples, []
    hashes = [prompt_hash(example) for example in examples]
    if options.eval_data is None:
        # A small file still gets one held-out prompt, as long as another is left to train on.
        ordered = sorted(set(hashes))
        taken = set(
            [value for value in ordered if value < options.eval_fraction or value == ordered[0]][: len(ordered) - 1]
        )
        held_out = [example for example, value in zip(examples, hashes, strict=True) if value in taken]
    else:
        held_out = read(options.eval_data, options, need, skipped, HELD_OUT).examples
        taken = set(map(prompt_hash, held_out))
        for example in (example for example, value in zip(examples, hashes, strict=True) if value in taken):
            skipped.add(Unusable("its prompt is in --eval-data"), example.file, example.row)
    training = [example for example, value in zip(examples, hashes, strict=True) if value not in taken]
    return training, sorted(held_out, key=prompt_hash)


def split_held_out(held_out: Sequence[Held]) -> tuple[list[Held], list[Held]]:
    """A third of the held-out prompts to pick the best step on, and the rest to report on. Too few all go to report."""
    picks = [int(prompt_hash(item.example) * 2**48) % 3 == 0 for item in held_out]
    if all(picks):
        return [], list(held_out)
    return list(compress(held_out, picks)), [item for item, pick in zip(held_out, picks, strict=True) if not pick]
