"""Recognising a table's layout from its first rows, or taking it from --columns."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from align.data.layouts.columns import CONVERSATIONS, ROLES
from align.data.layouts.conversations import is_transcript
from align.data.layouts.diagnoses import check_no_prompt_is_missed, what_is_missing
from align.data.layouts.labels import assign_label, late_labels
from align.data.layouts.layout import Kind, Layout, RequiredContent, Row
from align.data.layouts.mapping import ColumnMapping
from align.data.layouts.roles import assign_roles, assign_side_scores, prompts_end_in_replies, winner_columns
from align.data.layouts.sample import TableSample
from align.data.layouts.verdicts import winner_labels
from align.errors import UserError

OPTIONAL = ("system", "probability", "margin")  # any row may bring these, so the first rows need not

_SIDE_ROLES = {"pair": ["chosen", "rejected"], "verdict": ["first", "second"]}
_KIND_NAMES = {
    "ranked": "ranked lists",
    "scored list": "scored replies",
    "scored": "scored replies",
    "marked": "replies marked good or bad",
    "demonstration": "demonstrations",
    "prompt": "prompts",
}


def recognise(
    file: str, rows: list[Row], mapping: ColumnMapping, winner_values: Sequence[str] | None, required: RequiredContent
) -> Layout:
    """Return the layout of a table that begins with `rows`. Raise `UserError` if it lacks what is required."""
    rows = [mapping.extended(row) for row in rows]
    table = TableSample(file, rows, mapping.roles)
    assign_roles(table)
    voters = winner_columns(table)
    kind = _required_kind(table, voters, required)

    fields = table.fields
    prompt = fields.get("prompt", "")
    side_roles = _SIDE_ROLES.get(kind, [])
    sides = [fields[role] for role in side_roles]
    if not prompt and not set(side_roles) & set(table.mapped):
        check_no_prompt_is_missed(file, rows, sides, table.unassigned, side_roles[0])
    votes = [vote for voter in voters for vote in table.values(voter)]
    optional_fields = {role: "" if role in table.disabled else ROLES[role][0] for role in OPTIONAL}
    reply_columns = (*sides, fields.get("response", ""))
    return Layout(
        name=_name(kind, fields, voters, rows[0]),
        kind=kind,
        fields=optional_fields | fields,
        voters=tuple(voters),
        labels=winner_labels(sides, voters, votes, winner_values) if kind == "verdict" else {},
        repeats_prompt=bool(sides) and all(_begins(row.get(side), row.get(prompt)) for row in rows for side in sides),
        exact=any(str(row.get(name)).startswith(" ") for row in rows for name in reply_columns),
        no_prompts=all(value == "" for value in table.values(prompt)),
        late_labels=late_labels(table) if kind == "demonstration" else frozenset(),
    )


def _required_kind(table: TableSample, voters: list[str], required: RequiredContent) -> Kind:
    """Return the table's kind, or raise `UserError` if that kind does not have what is required."""
    kind = _kind(table, voters, required)
    has_prompt = "prompt" in table.fields
    if kind is None and has_prompt and required == "prompts":
        return "prompt"
    if kind is None or not (has_prompt or kind in _SIDE_ROLES):
        raise UserError(f"{table.file}: {what_is_missing(table.fields, voters, table.rows, table.columns)}")
    hint = f"Its columns are {', '.join(table.columns)}. --columns names the fields of another layout."
    if required == "preferences" and kind in ("demonstration", "prompt"):
        raise UserError(f"{table.file} holds {kind}s, but preferences are needed, such as chosen and rejected. {hint}")
    if required == "replies" and kind == "prompt":
        raise UserError(f"{table.file} holds prompts but no replies. {hint}")
    return kind


def _kind(table: TableSample, voters: list[str], required: RequiredContent) -> Kind | None:
    """Return the table's kind, or None if it has replies to compare but no sure way to compare them."""
    roles = set(table.fields)
    mapped = set(table.mapped)
    if roles & {"chosen", "rejected"} and not mapped & {"first", "second", "ranked", "replies", "response"}:
        return "pair" if {"chosen", "rejected"} <= roles else None
    if roles & {"first", "second"} and not mapped & {"ranked", "replies", "response"}:
        return _side_by_side_kind(table, voters, required)
    if "ranked" in roles:
        return "ranked"
    if "replies" in roles:
        replies = table.rows[0].get(table.fields["replies"])
        are_records = _is_list(replies) and str(replies).lstrip("[ \n").startswith("{")
        return "scored list" if are_records or roles & {"scores", "ranks"} else None
    if "response" in roles or prompts_end_in_replies(table):
        return _single_reply_kind(table, required)
    has_verdicts = bool(voters) and voters[0] not in ("label", "labels")
    return None if has_verdicts else "prompt"


def _side_by_side_kind(table: TableSample, voters: list[str], required: RequiredContent) -> Kind | None:
    lists_verdicts = any(_is_list(table.rows[0].get(voter)) for voter in voters)
    if lists_verdicts or not {"first", "second"} <= set(table.fields):
        return None
    if voters or "strength" in table.fields:
        return "verdict"
    assign_side_scores(table)
    return "verdict" if "first_score" in table.fields or required == "replies" else None


def _single_reply_kind(table: TableSample, required: RequiredContent) -> Kind:
    if required in ("preferences", "anything"):
        assign_label(table, required)
    elif required == "prompts":  # only so that a new reply does not inherit the mark, so a doubt stops nothing
        with suppress(UserError):
            assign_label(table, required)
    if "score" in table.fields:
        return "scored"
    return "marked" if "label" in table.fields else "demonstration"


def _name(kind: Kind, fields: dict[str, str], voters: list[str], row: Row) -> str:
    """Return what the layout is called in reports."""
    if kind == "pair":
        return _pair_name(fields, row)
    if kind != "verdict":
        return _KIND_NAMES[kind]
    if fields["first"] == "human_ref_a":
        return "SHP"
    if not voters and "strength" in fields:
        return "HelpSteer preferences"
    return "two replies and their votes" if len(voters) > 1 else "two replies and a winner"


def _pair_name(fields: dict[str, str], row: Row) -> str:
    if fields["chosen"] == "preferred_output":
        return "OpenAI preferences"
    if fields["chosen"] in CONVERSATIONS:
        return "conversations and a rejected reply"
    if "prompt" not in fields:
        return "HH-RLHF transcripts" if is_transcript(row.get(fields["chosen"])) else "pairs with the prompt implied"
    by_prompt = {"conversations": "ShareGPT pairs", "instruction": "Alpaca pairs"}
    return by_prompt.get(fields["prompt"], "prompt, chosen and rejected")


def _is_list(value: Any) -> bool:
    return str(value).lstrip().startswith("[")


def _begins(reply: Any, prompt: Any) -> bool:
    return isinstance(prompt, str) and isinstance(reply, str) and reply.startswith(prompt)
