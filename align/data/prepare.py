"""What a command needs of its data: prompts to sample from, or comparisons."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from align.data.layouts.gathering import digest
from align.data.reading import describe
from align.data.rendering.renderer import Renderer
from align.data.skipped import SkippedRows, Unusable
from align.errors import UserError
from align.options.shared import GenerationOptions
from align.records import Example, Group, Ids, Preference, Text, as_messages
from align.system.terminal import progress

MAX_LENGTH = 1024  # by default, for a prompt and its reply in training
LONGEST_PROMPT = 512  # by default, in training on prompts
MAX_SHARED = 16  # replies that rows of pairs may pool under one prompt
ONE_REPLY = "its prompt has only one reply"


@dataclass(frozen=True, slots=True)
class Prompt:
    """An example, with the token ids of its prompt."""

    example: Example
    ids: Ids


@dataclass(frozen=True, slots=True)
class Comparison:
    """A prompt and its replies as token ids, with the preferences between those replies."""

    group: Group
    preferences: tuple[Preference, ...]
    example: Example  # its replies are the group's, as text

    def pair_texts(self) -> list[tuple[Text, Text, Text]]:
        """Return each preference as its prompt, its chosen reply and its rejected one."""
        replies = self.example.replies
        return [(self.example.prompt, replies[pair.chosen], replies[pair.rejected]) for pair in self.preferences]


def length_limit(max_length: int | None, context: int, new_tokens: int | None = None) -> int:
    """Return --max-length, or its default for training: on examples, or on prompts that get `new_tokens` more."""
    default = MAX_LENGTH if new_tokens is None else LONGEST_PROMPT + new_tokens
    return max_length or min(context, default)


def checksum(ids: Iterable[Ids]) -> str:
    """Return a hash of token ids. It changes with the data, the tokenizer and the template, but not with a path."""
    running = hashlib.sha256()
    for each in ids:
        running.update(array("i", each))
        running.update(array("i", [-1]))
    return running.hexdigest()


def distinct_prompts(examples: Sequence[Example], skipped: SkippedRows) -> list[Example]:
    """Keep only the first of the rows of preferences that have the same prompt.

    Rows of prompts alone all stay: their other columns, or how often they come, may matter.
    """
    seen: set[bytes] = set()
    kept = []
    for example in examples:
        key = digest(example.prompt, "user")
        if key in seen and len(example.replies) > 1:
            skipped.add(Unusable("its prompt is an earlier row's"), example.file, example.row)
        else:
            seen.add(key)
            kept.append(example)
    return kept


def prompts(
    examples: Sequence[Example],
    renderer: Renderer,
    options: GenerationOptions,
    skipped: SkippedRows,
    training: bool = False,
) -> list[Prompt]:
    """Return the prompts that fit, as ids. Unless they are for `training`, the default limit is the whole context."""
    room = options.max_new_tokens
    limit = length_limit(options.max_length, renderer.context, room if training else renderer.context)
    if room >= limit:
        bound = f"--max-length {limit}" if options.max_length else f"{renderer.name}'s context of {limit} tokens"
        raise UserError(f"--max-new-tokens {room} leaves no room for a prompt in {bound}.")
    kept = []
    for example, group in zip(examples, renderer.prompts(examples, limit, room), strict=True):
        if isinstance(group, Group):
            kept.append(Prompt(replace(renderer.with_system(example), exact=True), group.prompt))
        else:
            skipped.add(group, example.file, example.row)
    return kept


def comparisons(
    examples: Sequence[Example], renderer: Renderer, max_length: int | None, skipped: SkippedRows
) -> list[Comparison]:
    """Return the preferences as ids. Successive rows that share a prompt and a reply are merged, to read it once."""
    kept: list[Comparison] = []
    for comparison in render_examples(examples, renderer, max_length, skipped):
        if not comparison.preferences:
            skipped.add(Unusable(ONE_REPLY), comparison.example.file, comparison.example.row)
        elif kept and (merged := _merge(kept[-1], comparison)):
            kept[-1] = merged
        else:
            kept.append(comparison)
    return kept


def render_examples(
    examples: Sequence[Example], renderer: Renderer, max_length: int | None, skipped: SkippedRows
) -> Iterator[Comparison]:
    """Yield the examples that can be trained on as ids, each with the preferences whose two sides still differ."""
    limit = length_limit(max_length, renderer.context)
    with progress("tokenise", len(examples), transient=True) as advance:
        for done, (example, group) in enumerate(zip(examples, renderer.groups(examples, limit), strict=True), 1):
            if done % 1024 == 0:
                advance(done, "")
            if not isinstance(group, Group):
                skipped.add(group, example.file, example.row)
                continue
            ids = [reply.ids for reply in group.replies]
            preferences = tuple(pair for pair in example.preferences if ids[pair.chosen] != ids[pair.rejected])
            if preferences or len(example.replies) < 2:
                yield Comparison(group, preferences, example)
            else:
                skipped.add(Unusable(_why_no_pair_is_left(example, group, limit)), example.file, example.row)


def _why_no_pair_is_left(example: Example, group: Group, limit: int) -> str:
    if reason := nothing_to_compare(example):
        return reason
    if all(reply.ended for reply in group.replies):
        return "its replies are the same once rendered"
    return f"what its replies differ in lies beyond --max-length {limit}"


def nothing_to_compare(example: Example) -> str | None:
    """Return why the example has no two different replies to compare, or None if it has."""
    if not example.preferences:
        return ONE_REPLY
    replies = [as_messages(reply, "assistant") for reply in example.replies]
    return "its replies are identical" if all(reply == replies[0] for reply in replies) else None


def _merge(earlier: Comparison, later: Comparison) -> Comparison | None:
    """Return the two as one, or None unless they share their prompt and a reply, and the result is small enough."""
    if earlier.group.prompt != later.group.prompt or len(earlier.preferences) >= MAX_SHARED**2:
        return None
    new = [reply for reply in later.group.replies if reply not in earlier.group.replies]
    replies = (*earlier.group.replies, *new)
    if len(new) == len(later.group.replies) or len(replies) > MAX_SHARED:
        return None
    new_texts = tuple(later.example.replies[later.group.replies.index(reply)] for reply in new)
    indices = [replies.index(reply) for reply in later.group.replies]
    renumbered = tuple(
        pair._replace(chosen=indices[pair.chosen], rejected=indices[pair.rejected]) for pair in later.preferences
    )
    return Comparison(
        replace(earlier.group, replies=replies),
        earlier.preferences + renumbered,
        replace(earlier.example, replies=earlier.example.replies + new_texts),
    )


def require_rows(kept: Sequence[object], source: object, skipped: SkippedRows) -> None:
    """Stop if rows are broken or none is left to work on. Otherwise print what was left out."""
    skipped.check()
    if not kept:
        raise UserError("\n  ".join([f"{describe(source)} has no row left to use. Left out:", *skipped.lines()]))
    skipped.report()
