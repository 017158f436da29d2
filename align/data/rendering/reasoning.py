"""An assistant's reasoning, which data holds in a field of its own or as a `<think>` block before the answer."""

from dataclasses import dataclass

from align.records import Message, Text

THINK, END_THINK = "<think>", "</think>"
FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Reasoning:
    text: str
    block: str  # the same between its tags, spaced as the data has it
    answer: str  # the turn's content without it


def reasoning_of(turn: Message) -> Reasoning | None:
    """One tag may be missing: the prompt may have ended with the first, or the reply been cut before the second."""
    content = turn["content"]
    if turn["role"] != "assistant" or (len(turn) == 2 and "think>" not in content):
        return None
    if text := next((str(turn[name]) for name in FIELDS if turn.get(name)), None):
        return Reasoning(text, f"{THINK}\n{text}\n{END_THINK}\n\n", content)
    inside, closed, rest = content.lstrip().partition(END_THINK)
    if not (closed or inside.startswith(THINK)) or THINK in inside[1:]:  # the tags are at most spoken of
        return None
    inside, answer = inside.removeprefix(THINK), rest.lstrip()
    gap = rest[: len(rest) - len(answer)]
    return Reasoning(inside.strip("\n"), THINK + inside + closed + gap, answer)


def without_reasoning_fields(turn: Message) -> Message:
    return {name: value for name, value in turn.items() if name not in FIELDS}


def final_answer(reply: Text) -> Text:
    """A reply without its reasoning. One that never stops reasoning has no answer."""
    if isinstance(reply, str):
        return reply.partition(END_THINK)[2].lstrip() if reply.lstrip().startswith(THINK) else reply
    return [
        without_reasoning_fields(turn) | {"content": final_answer(turn["content"])}
        if turn["role"] == "assistant"
        else turn
        for turn in reply
    ]
