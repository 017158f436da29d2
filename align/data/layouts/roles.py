"""Finding the columns that hold a table's prompt, its replies and the verdicts on them."""

import re
from typing import Any

from align.data.layouts.columns import CONVERSATIONS, ROLES, SIDES
from align.data.layouts.marks import ANSWERS, as_word
from align.data.layouts.sample import TableSample
from align.errors import UserError
from align.records import as_messages

MORE_PROMPT = ("question", "query", "context", "instruction", "problem")  # beside another prompt, they add to it
LONGEST_SIDE_NAME = 12  # characters


def assign_roles(table: TableSample) -> None:
    _assign_prompt(table)
    _assign_replies(table)
    _assign_implicit_chosen(table)


def _assign_prompt(table: TableSample) -> None:
    """Find the prompt. No part of it may go missing, so a second column is its earlier turns or more of its text."""
    table.assign("prompt", [name for name in ROLES["prompt"] if table.texts(name)])
    table.assign("prompt", [name for name in ROLES["prompt"] if name not in CONVERSATIONS])
    table.assign("prompt", [name for name in CONVERSATIONS if table.has_turns(name)])  # broken, as its rows will say
    table.assign("input", ROLES["input"])
    prompts = table.texts(table.fields.get("prompt", ""))
    if "prompt" in table.mapped or not prompts or not isinstance(prompts[0], str):
        return
    for name in CONVERSATIONS:
        conversations = [text for text in table.texts(name) if not isinstance(text, str)]
        if name not in table.unassigned or not conversations:
            continue
        if any(turn["content"].strip() in prompts[0] for turn in conversations[0] if turn["role"] == "user"):
            del table.fields["prompt"]  # the conversation has it, and more
            table.assign("prompt", [name])
        else:
            table.assign("history", [name])
        return
    _assign_more_prompt(table)


def _assign_more_prompt(table: TableSample) -> None:
    """Take as the input a second column of prompt text, unless the prompt already contains it."""
    fields = table.fields
    for name in MORE_PROMPT:
        if name not in table.unassigned or not table.texts(name):
            continue
        if all(str(row.get(name, "")).strip() in str(row.get(fields["prompt"])) for row in table.rows):
            continue
        if "input" in fields and table.texts(fields["input"]):
            raise UserError(
                f"{table.file}: {fields['prompt']}, {fields['input']} and {name} may all be part of "
                "the prompt. Join them, or pick with --columns prompt=NAME,input=NAME."
            )
        fields.pop("input", None)
        table.assign("input", [name])


def _assign_replies(table: TableSample) -> None:
    """Assign the other roles by name, and then correct those whose values show that the name misleads."""
    fields = table.fields
    for role, names in ROLES.items():
        if role != "prompt":
            table.assign(role, names)
    for first, second in SIDES:
        if not {"first", "second"} & set(fields) and first in table.unassigned and second in table.unassigned:
            fields |= {"first": first, "second": second}
    chosen = table.values(fields.get("chosen", ""))
    chosen_names_a_side = bool(chosen) and all(len(str(value)) <= LONGEST_SIDE_NAME for value in chosen)
    if "first" in fields and "chosen" not in table.mapped and chosen_names_a_side:
        fields.setdefault("winner", fields.pop("chosen"))
        fields.pop("rejected", None)
    if "strength" in fields and "strength" not in table.mapped and not _is_helpsteer(table):
        fields.setdefault("winner", fields.pop("strength"))
    if "response" in fields and any(map(_lists_replies, table.values(fields["response"]))):
        role = "ranked" if fields["response"] == "output" else "replies"  # Alpaca's lists are in order
        fields.setdefault(role, fields.pop("response"))


def _assign_implicit_chosen(table: TableSample) -> None:
    """Beside a rejected reply with no chosen one, take the row's response or its conversation's last message."""
    fields = table.fields
    if "chosen" in fields or "rejected" not in fields:
        return
    if all(as_word(value) in ANSWERS for value in table.filled(fields["rejected"])):
        return  # it is a flag, and holds no replies
    if "response" in fields and "response" not in table.mapped:
        fields["chosen"] = fields.pop("response")
    elif prompts_end_in_replies(table) and "history" not in fields:
        fields["chosen"] = fields.pop("prompt")


def assign_side_scores(table: TableSample) -> None:
    """Find a score for each of two replies, such as score_a and score_b."""
    for stem in ("winner_model_", "score_", "score", "rating_", "rating"):
        names = {f"{side}_score": stem + table.fields[side][-1] for side in ("first", "second")}
        if set(names.values()) <= set(table.columns):
            table.fields |= names


def winner_columns(table: TableSample) -> list[str]:
    """Return the columns that each name a winner. There are several if people voted."""
    if "winner" in table.fields:
        return table.mapped.get("winner", [table.fields["winner"]])
    return [name for name in table.unassigned if re.fullmatch(r"annotator_?\d+", name)]


def prompts_end_in_replies(table: TableSample) -> bool:
    column = table.fields.get("prompt", "")
    prompts = table.texts(column)
    if not prompts:
        return table.has_turns(column)  # they are all broken, and only reading the rows can say how
    return any(as_messages(text, "user")[-1]["role"] == "assistant" for text in prompts)


def _is_helpsteer(table: TableSample) -> bool:
    """Return whether the strength is HelpSteer's. Elsewhere, a preference of 1 or 2 may name a side."""
    fields = table.fields
    if fields.get("first") not in ("response_1", "response1"):
        return False
    is_signed = any(str(value).startswith("-") for value in table.values(fields["strength"]))
    return is_signed or fields["strength"] == "preference_strength" or fields.get("prompt") == "context"


def _lists_replies(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
