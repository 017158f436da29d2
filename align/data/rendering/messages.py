"""Putting a conversation's messages in the form that a template reads."""

from collections.abc import Sequence

from align.data.rendering.reasoning import FIELDS, reasoning_of, without_reasoning_fields
from align.records import Message


def with_reasoning_as(turn: Message, fields: bool) -> Message:
    """In every field that templates read it from, or else as a block in the content."""
    if (reasoning := reasoning_of(turn)) is None:
        return turn
    if fields:
        return turn | dict.fromkeys(FIELDS, reasoning.text) | {"content": reasoning.answer}
    return without_reasoning_fields(turn) | {"content": reasoning.block + reasoning.answer}


def with_results_linked(turns: Sequence[Message], new_ids: bool) -> list[Message]:
    """Each tool's result gets the name of its call: the one with its id, or else the first that has no result yet.

    With `new_ids`, each call and its result get an id of nine letters and digits, which Mistral's templates demand.
    """
    linked, count = [], 0
    waiting: list[tuple[str | None, Message]] = []  # a call's own id, and what its result must carry
    for turn in turns:
        if turn.get("tool_calls"):
            calls, waiting = [], []
            for call in turn["tool_calls"]:
                count += 1
                link = {"name": call.get("function", call).get("name")}
                if new_ids:
                    link["tool_call_id"] = f"call{count:05d}"
                waiting.append((call.get("id"), link))
                calls.append(call | {"id": link["tool_call_id"]} if new_ids else call)
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and waiting:
            ids = [given for given, _ in waiting]
            own = turn.get("tool_call_id")
            turn = turn | waiting.pop(ids.index(own) if own in ids else 0)[1]
        linked.append(turn)
    return linked
