"""Making an example fit a length limit: first its oldest turns go, and then the ends of its replies."""

from array import array
from bisect import bisect_left
from dataclasses import replace
from functools import cache

from align.data.rendering.encoding import Encoder
from align.data.skipped import BadRow
from align.records import Example, Group, Ids, Reply, as_messages

SLIGHTLY_OVER = 1.2  # times the limit. Such a conversation usually needs to lose only one exchange


def drop_old_turns(encoder: Encoder, example: Example, whole: Group, limit: int) -> Group | BadRow:
    """Encode the example again, without as few of its oldest turns as will make it fit.

    The system message and the last question always stay, so the result may still be too long.
    """
    turns = as_messages(example.prompt, "user")
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    starts = [index for index, turn in enumerate(turns) if turn["role"] == "user" and index > len(system)]
    if not starts:
        return whole

    @cache
    def encoded_from(start: int) -> Group | BadRow:
        (group,) = encoder.encode([replace(example, prompt=system + turns[start:])])
        return group

    def fits(start: int) -> bool:
        group = encoded_from(start)
        return isinstance(group, BadRow) or group.length <= limit

    if whole.length < SLIGHTLY_OVER * limit and fits(starts[0]):
        return encoded_from(starts[0])
    first_that_fits = bisect_left(starts, True, key=fits)
    return encoded_from(starts[min(first_that_fits, len(starts) - 1)])


def cut_prompt(group: Group, limit: int, prefix_length: int) -> list[int]:
    """Return the prompt without its beginning, if it leaves the replies too little: under half of the limit."""
    longest_reply = group.length - len(group.prompt)
    allowed = max(limit - longest_reply, limit // 2)
    excess = max(len(group.prompt) - allowed, 0)
    return [*group.prompt[:prefix_length], *group.prompt[prefix_length + excess :]]


def cut_reply(reply: Reply, room: int, suffix: Ids) -> Reply:
    """Return the reply's first `room` tokens, and then the `suffix` that closes a scorer's every text."""
    if len(reply.ids) <= room + len(suffix):
        return reply
    trained = None if reply.trained is None else [*reply.trained[:room], *[0] * len(suffix)]
    return Reply(array("i", [*reply.ids[:room], *suffix]), ended=False, trained=trained)
