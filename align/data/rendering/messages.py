"""Putting a conversation's messages in the form that a template reads."""

from collections.abc import Sequence

from align.data.rendering.reasoning import FIELDS, reasoning_of, without_reasoning_fields
from align.records import Message


def have_only_text(turns: Sequence[Message]) -> bool:
    """Return whether each turn has just a role and its content, as nearly all do."""
    return max(map(len, turns)) == 2


def with_reasoning_as(turn: Message, fields: bool) -> Message:
    """Return the turn with its reasoning in every field that templates read, or else as a block in its content."""
    reasoning = reasoning_of(turn)
    if reasoning is None:
        return turn
    if fields:
        return turn | dict.fromkeys(FIELDS, reasoning.text) | {"content": reasoning.answer}
    return without_reasoning_fields(turn) | {"content": reasoning.block + reasoning.answer}


def with_results_linked(turns: Sequence[Message], new_ids: bool) -> list[Message]:
    """Each tool's result gets the name of its call: the one with its id, or else the first that has no result yet.

    With `new_ids`, each call and its result get an id of nine letters and digits, which Mistral's templates demand.
    """
    linked = []
    count = 0
    waiting: list[tuple[str | None, Message]] = []  # a call's own id, and what its result must carry
    for turn in turns:
        if turn.get("tool_calls"):
            calls = []
            waiting = []
            for call in turn["tool_calls"]:
                count += 1
                link = {"name": call.get("function", call).get("name")}
                if new_ids:
                    link["tool_call_id"] = f"call{count:05d}"
                waiting.append((call.get("id"), link))
                calls.append(call | {"id": link["tool_call_id"]} if new_ids else call)
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and waiting:
            call_ids = [call_id for call_id, _ in waiting]
            own_id = turn.get("tool_call_id")
            _, link = waiting.pop(call_ids.index(own_id) if own_id in call_ids else 0)
            turn = turn | link
        linked.append(turn)
    return linked
