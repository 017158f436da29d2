"""Which prompts are held out: by a hash of their words, so that every command holds out the same ones."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

from align.data.files.sources import HELD_OUT
from align.data.layouts.layout import RequiredContent
from align.data.prepare import Comparison, Prompt
from align.data.reading import read
from align.data.skipped import SkippedRows, Unusable
from align.options.shared import LanguageTraining, is_none
from align.records import Example, as_messages

Item = TypeVar("Item", Prompt, Comparison)
HASH_BYTES = 6
HASH_VALUES = 256**HASH_BYTES


def prompt_hash(example: Example) -> float:
    """Return a number in [0, 1) that depends on the prompt's words: not its layout, spacing or system message."""
    turns = [turn for turn in as_messages(example.prompt, "user") if turn["role"] != "system"]
    texts = [turn["content"].strip() for turn in turns]
    if not any(texts):  # with no prompt, only the replies tell rows apart
        texts = sorted(str(turn["content"]) for reply in example.replies for turn in as_messages(reply, "assistant"))
    digest = hashlib.blake2b("\0".join(texts).encode(), digest_size=HASH_BYTES).digest()
    return int.from_bytes(digest) / HASH_VALUES


def read_splits(
    options: LanguageTraining, required: RequiredContent, skipped: SkippedRows
) -> tuple[list[Example], list[Example]]:
    """Return training and held-out examples, which share no prompt. The held-out ones are in their hashes' order."""
    examples = read(options.data, options, required, skipped).examples
    if is_none(options.eval_data):
        return examples, []
    hashes = [prompt_hash(example) for example in examples]
    if options.eval_data is None:
        held_out = []
        held_out_hashes = _lowest_hashes(hashes, options.eval_fraction)
    else:
        held_out = read(options.eval_data, options, required, skipped, HELD_OUT).examples
        held_out_hashes = set(map(prompt_hash, held_out))
    training = []
    for example, value in zip(examples, hashes, strict=True):
        if value not in held_out_hashes:
            training.append(example)
        elif options.eval_data is None:
            held_out.append(example)
        else:
            skipped.add(Unusable("its prompt is in --eval-data"), example.file, example.row)
    return training, sorted(held_out, key=prompt_hash)


def _lowest_hashes(hashes: Sequence[float], fraction: float) -> set[float]:
    """Return the hashes below `fraction`. Even a small file gives one, as long as another is left to train on."""
    ordered = sorted(set(hashes))
    below = sum(value < fraction for value in ordered)
    count = min(max(below, 1), len(ordered) - 1)
    return set(ordered[:count])


def split_held_out(held_out: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return a validation set, of about a third, on which to pick the best step, and a test set to report on.

    If that would leave nothing to report on, all go to the test set.
    """
    validation: list[Item] = []
    test: list[Item] = []
    for item in held_out:
        if int(prompt_hash(item.example) * HASH_VALUES) % 3 == 0:
            validation.append(item)
        else:
            test.append(item)
    if not test:
        return [], validation
    return validation, test
