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
    example: Example
    ids: Ids


@dataclass(frozen=True, slots=True)
class Comparison:
    group: Group
    preferences: tuple[Preference, ...]
    example: Example  # its replies are the group's, as text

    def pair_texts(self) -> list[tuple[Text, Text, Text]]:
        prompt, replies = self.example.prompt, self.example.replies
        return [(prompt, replies[p.chosen], replies[p.rejected]) for p in self.preferences]


def length_limit(max_length: int | None, context: int, new_tokens: int | None = None) -> int:
    """In training: on examples, or on prompts that get `new_tokens` more."""
    return max_length or min(context, MAX_LENGTH if new_tokens is None else LONGEST_PROMPT + new_tokens)


def checksum(ids: Iterable[Ids]) -> str:
    """Of token ids. It changes with the data, wherever that is kept, and with the tokenizer and the template."""
    running = hashlib.sha256()
    for each in ids:
        running.update(array("i", each))
        running.update(array("i", [-1]))
    return running.hexdigest()


def distinct_prompts(examples: Sequence[Example], skipped: SkippedRows) -> list[Example]:
    """A preference file repeats a prompt for each of its pairs, and the first row stands for them all.

    Rows of prompts alone all stay: their other columns, or how often they come, may matter.
    """
    seen, kept = set[bytes](), []
    for example in examples:
        if (key := digest(example.prompt, "user")) in seen and len(example.replies) > 1:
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
    """Without --max-length, a prompt that is not for `training` may have all that the context leaves."""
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
    """Rows in a run that share a prompt and a reply become one comparison, so that each reply is read once."""
    kept: list[Comparison] = []
    for comparison in usable(examples, renderer, max_length, skipped):
        if not comparison.preferences:
            skipped.add(Unusable(ONE_REPLY), comparison.example.file, comparison.example.row)
        elif kept and (pooled := _pool(kept[-1], comparison)):
            kept[-1] = pooled
        else:
            kept.append(comparison)
    return kept


def usable(
    examples: Sequence[Example], renderer: Renderer, max_length: int | None, skipped: SkippedRows
) -> Iterator[Comparison]:
    """The examples that can be trained on, each with the preferences whose two sides still differ."""
    limit = length_limit(max_length, renderer.context)
    with progress("tokenise", len(examples), transient=True) as advance:
        for done, (example, group) in enumerate(zip(examples, renderer.groups(examples, limit), strict=True), 1):
            if done % 1024 == 0:
                advance(done, "")
            if not isinstance(group, Group):
                skipped.add(group, example.file, example.row)
                continue
            ids = [reply.ids for reply in group.replies]
            preferences = tuple(p for p in example.preferences if ids[p.chosen] != ids[p.rejected])
            if preferences or len(example.replies) < 2:
                yield Comparison(group, preferences, example)
                continue
            cut = f"what its replies differ in lies beyond --max-length {limit}"
            reason = (
                cut if not all(reply.ended for reply in group.replies) else "its replies are the same once rendered"
            )
            skipped.add(Unusable(nothing_to_compare(example) or reason), example.file, example.row)


def nothing_to_compare(example: Example) -> str | None:
    if not example.preferences:
        return ONE_REPLY
    replies = [as_messages(reply, "assistant") for reply in example.replies]
    return "its replies are identical" if all(reply == replies[0] for reply in replies) else None


def _pool(earlier: Comparison, later: Comparison) -> Comparison | None:
    replies = list(earlier.group.replies)
    new = (
        [reply for reply in later.group.replies if reply not in replies]
        if earlier.group.prompt == later.group.prompt
        else None
    )
    if new is None or len(new) == len(later.group.replies) or len(replies) + len(new) > MAX_SHARED:
        return None
    if len(earlier.preferences) >= MAX_SHARED**2:
        return None
    replies += new
    texts = earlier.example.replies + tuple(later.example.replies[later.group.replies.index(reply)] for reply in new)
    places = [replies.index(reply) for reply in later.group.replies]
    moved = tuple(p._replace(chosen=places[p.chosen], rejected=places[p.rejected]) for p in later.preferences)
    return Comparison(
        replace(earlier.group, replies=tuple(replies)),
        earlier.preferences + moved,
        replace(earlier.example, replies=texts),
    )


def require_rows(kept: Sequence[object], source: object, skipped: SkippedRows) -> None:
    """Settle the skipped, and stop if nothing is left to work on."""
    skipped.check()
    if not kept:
        raise UserError("\n  ".join([f"{describe(source)} has no row left to use. Left out:", *skipped.lines()]))
    skipped.report()
