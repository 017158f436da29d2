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
    """Return an assistant's reasoning, from a field, a block in its content or both, or None if it has none."""
    content = turn["content"]
    if turn["role"] != "assistant" or (len(turn) == 2 and "think>" not in content):
        return None
    text = next((str(turn[name]) for name in FIELDS if turn.get(name)), None)
    if text is None:
        return _leading_block(content)
    if content.lstrip().startswith(THINK) and (block := _leading_block(content)):
        content = block.answer
        if block.text.strip() not in text:  # some data has the same reasoning in both places
            text += "\n\n" + block.text
    return Reasoning(text, f"{THINK}\n{text}\n{END_THINK}\n\n", content)


def _leading_block(content: str) -> Reasoning | None:
    """Parse the `<think>` block that opens a text.

    One tag may be missing: the prompt may have ended with the first, or the reply been cut before the second.
    """
    inside, closing_tag, rest = content.lstrip().partition(END_THINK)
    has_a_tag = bool(closing_tag) or inside.startswith(THINK)
    if not has_a_tag or THINK in inside[1:]:  # the text at most speaks of the tags
        return None
    inside = inside.removeprefix(THINK)
    answer = rest.lstrip()
    gap = rest.removesuffix(answer)
    return Reasoning(inside.strip("\n"), THINK + inside + closing_tag + gap, answer)


def without_reasoning_fields(turn: Message) -> Message:
    return {name: value for name, value in turn.items() if name not in FIELDS}


def final_answer(reply: Text) -> Text:
    """Return a reply without its reasoning. One that never stops reasoning has no answer."""
    if isinstance(reply, str):
        return reply.partition(END_THINK)[2].lstrip() if reply.lstrip().startswith(THINK) else reply
    turns = []
    for turn in reply:
        if turn["role"] == "assistant" and (len(turn) > 2 or THINK in turn["content"]):
            turn = without_reasoning_fields(turn) | {"content": final_answer(turn["content"])}
        turns.append(turn)
    return turns
