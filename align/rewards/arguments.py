"""The arguments that a reward function can ask for, under align's conventions and under TRL's."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from align.records import Response, as_messages, last_said

PLURALS = {"prompt": "prompts", "response": "responses"}


@dataclass(frozen=True)
class TrainerState:
    """The part of Transformers' `TrainerState` that reward schedules read."""

    global_step: int
    max_steps: int


def of_one_reply(response: Response) -> dict[str, Any]:
    return {
        **response.example.columns,
        "prompt": last_said(response.example.prompt, "user"),
        "messages": as_messages(response.example.prompt, "user"),
        "response": last_said(response.reply, "assistant"),
        "tokens": list(response.tokens),
    }


def of_a_batch(responses: Sequence[Response]) -> dict[str, Any]:
    rows = [of_one_reply(response) for response in responses]
    names = dict.fromkeys(name for row in rows for name in row)
    return {PLURALS.get(name, name): [row.get(name) for row in rows] for name in names}


def as_in_trl(
    responses: Sequence[Response],
    columns: Collection[str],
    state: TrainerState,
    log_metric: Callable[[str, float], None],
) -> dict[str, Any]:
    """Return the arguments that TRL passes. `columns` are the whole data's, and a row that lacks one has None."""
    prompts: list[Any] = []
    completions: list[Any] = []
    for response in responses:
        prompt, reply = response.example.prompt, response.reply
        is_conversation = not isinstance(prompt, str)
        prompts.append(as_messages(prompt, "user") if is_conversation else prompt)
        completions.append(as_messages(reply, "assistant") if is_conversation else last_said(reply, "assistant"))
    return {
        **{name: [response.example.columns.get(name) for response in responses] for name in columns},
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(response.ids) for response in responses],
        "trainer_state": state,
        "log_metric": log_metric,
        "log_extra": lambda column, values: None,  # it fills TRL's table of completions, which align does not have
    }
