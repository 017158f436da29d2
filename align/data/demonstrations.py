"""Examples to imitate: demonstrations, replies that are marked good, and the winners of preferences."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from align.data.layouts.verdicts import TIE
from align.data.prepare import Comparison, render_examples
from align.data.rendering.imitation import DemonstrationRenderer
from align.data.skipped import SkippedRows, Unusable
from align.records import Example, as_messages

MARKED_BAD = "its reply is marked bad"
RATED_LOW = "its best reply is marked bad or rated low (--columns score=none ignores ratings)"


def demonstrations(
    examples: Sequence[Example], renderer: DemonstrationRenderer, max_length: int | None, skipped: SkippedRows
) -> list[Comparison]:
    """Return the replies to imitate as token ids. Each result has one reply, and no preferences."""
    kept = []
    for each in render_examples(to_imitate(examples, renderer.all_turns, skipped), renderer, max_length, skipped):
        if each.group.replies[0].trained_tokens:
            kept.append(each)
        else:
            skipped.add(Unusable("none of the tokens to train on fits"), each.example.file, each.example.row)
    return kept


def to_imitate(examples: Sequence[Example], all_turns: bool, skipped: SkippedRows) -> list[Example]:
    """Return an example for each reply that the data wants imitated. Rows that have none are added to `skipped`."""
    kept = []
    for example in examples:
        try:
            best = [_with_one_reply(example, place) for place in _best_replies(example)]
            weighted = [each for each in best if _has_a_turn_to_train(each, all_turns)]
            if not weighted:
                raise Unusable("all of the assistant's turns have weight 0" if all_turns else "its reply has weight 0")
        except Unusable as problem:
            skipped.add(problem, example.file, example.row)
        else:
            kept += weighted
    return kept


def _best_replies(example: Example) -> list[int]:
    """Return the indices of the good replies with the top score or, with no marks, of the one that wins most often."""
    if example.marks:
        good = [place for place, mark in enumerate(example.marks) if mark]
        if not good:
            raise Unusable(RATED_LOW if example.scores else MARKED_BAD)
        if not example.scores:
            return good
        top = max(example.scores[place] for place in good)
        return [place for place in good if example.scores[place] == top]
    if len(example.replies) == 1:
        return [0]
    decided = [pair for pair in example.preferences if pair.probability != TIE]
    wins = Counter(pair.chosen if pair.probability > TIE else pair.rejected for pair in decided)
    if not wins:
        raise Unusable("none of its replies wins" if example.replies else "it has no reply to imitate")
    return [max(wins, key=wins.__getitem__)]


def _with_one_reply(example: Example, place: int) -> Example:
    if len(example.replies) == 1:
        return example
    one = slice(place, place + 1)
    return replace(
        example, replies=example.replies[one], preferences=(), scores=example.scores[one], marks=example.marks[one]
    )


def _has_a_turn_to_train(example: Example, all_turns: bool) -> bool:
    turns = as_messages(example.replies[0], "assistant")
    if all_turns:
        turns += as_messages(example.prompt, "user")
    weights = [turn.get("weight", 1) for turn in turns if turn["role"] == "assistant"]
    return not weights or any(weights)
