"""Recognising a table's layout from its first rows, or taking it from --columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from align.data.columns import ROLES, SIDES, column_name, position
from align.data.conversations import as_list, is_conversation, is_transcript, is_turn, shared_prompt
from align.errors import UserError, suggest
from align.options.shared import Reading
from align.records import Text

Kind = Literal["pair", "verdict", "ranked", "scored list", "scored", "demonstration", "prompt"]
Need = Literal["prompts", "replies", "preferences", "anything"]
Row = dict[str, Any]

_OPTIONAL = ("system", "probability", "margin")  # any row may bring these, so the first rows need not
_ASKING = ("prompt", "input", "history")
_READ = {
    "pair": (*_ASKING, "chosen", "rejected"),
    "verdict": (*_ASKING, "first", "second", "strength", "first_score", "second_score"),
    "ranked": (*_ASKING, "ranked"),
    "scored list": (*_ASKING, "replies", "scores", "ranks"),
    "scored": (*_ASKING, "response", "score"),
    "demonstration": (*_ASKING, "response"),
    "prompt": _ASKING,
}


@dataclass(frozen=True)
class Layout:
    name: str
    kind: Kind
    fields: dict[str, str]  # by role, the column that plays it
    voters: tuple[str, ...] = ()  # the columns that each name a winner
    winner_values: Sequence[str] | None = None
    repeats_prompt: bool = False  # each reply's text begins with the prompt's
    no_prompts: bool = False  # its prompts are all empty, so an empty one is no slip

    @property
    def compares(self) -> bool:
        return self.kind not in ("demonstration", "prompt")

    def columns(self) -> dict[str, str]:
        """The fields that the layout rests on."""
        voters = {"winner": "+".join(self.voters)} if self.voters and self.kind == "verdict" else {}
        return {role: self.fields[role] for role in _READ[self.kind] if role in self.fields} | voters


def recognise(file: str, rows: list[Row], options: Reading, need: Need) -> Layout:
    """`rows` are the table's first ones, under their plain column names."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    mapped = _mapped(file, columns, options)
    fields = {role: names[0] for role, names in mapped.items()}
    free = [name for name in columns if not any(name in names for names in mapped.values())]

    def values(name: str) -> list[Any]:
        return [row[name] for row in rows if row.get(name) is not None]

    def claim(role: str, names: Sequence[str]) -> None:
        if role not in fields and (found := next((name for name in names if name in free), None)):
            fields[role] = found
            free.remove(found)

    claim("prompt", [name for name in ROLES["prompt"] if not _all_numbers(values(name))] + list(ROLES["prompt"]))
    for role, names in ROLES.items():
        claim(role, names)
    for first, second in SIDES:
        if "first" not in fields and "second" not in fields and first in free and second in free:
            fields |= {"first": first, "second": second}
    if "response" in fields and any(_lists_replies(value) for value in values(fields["response"])):
        fields.setdefault("ranked" if fields["response"] == "output" else "replies", fields.pop("response"))
    voters = mapped.get("winner") or [name for name in free if re.fullmatch(r"annotator_?\d+", name)]
    voters = voters or [fields[role] for role in ("winner",) if role in fields]

    kind = _kind(fields, set(mapped), columns, voters, rows)
    if kind is None or ("prompt" not in fields and kind not in ("pair", "verdict")):
        if need != "prompts" or "prompt" not in fields:
            raise UserError(f"{file}: {_what_is_missing(fields, voters, rows, columns)}")
        kind = "prompt"
    if need == "preferences" and kind in ("demonstration", "prompt"):
        raise UserError(
            f"{file} holds {kind}s, but preferences are needed: chosen and rejected, or two replies and a winner. "
            f"Its columns are {', '.join(columns)}. --columns names the fields of another layout."
        )
    if need == "replies" and kind == "prompt":
        raise UserError(f"{file} holds prompts but no replies. Its columns are {', '.join(columns)}.")
    fields = {role: ROLES[role][0] for role in _OPTIONAL} | fields
    sides = [fields[role] for role in {"pair": ("chosen", "rejected"), "verdict": ("first", "second")}.get(kind, ())]
    repeats = bool(sides) and all(
        _repeats(row.get(fields.get("prompt", "")), [row.get(side) for side in sides]) for row in rows
    )
    if "prompt" not in fields and not {"first", "chosen"} & set(mapped):
        _check_no_prompt_is_missed(file, rows, sides, free, "chosen" if kind == "pair" else "first")
    blank = all(value == "" for value in values(fields.get("prompt", "")))
    return Layout(
        _name(kind, fields, voters, rows[0]), kind, fields, tuple(voters), options.winner_values, repeats, blank
    )


def _check_no_prompt_is_missed(file: str, rows: list[Row], sides: list[str], free: list[str], role: str) -> None:
    """Bare replies beside a column of sentences that we cannot name: training without it would look just as well."""
    pairs = [[row.get(side) for side in sides] for row in rows]
    bare = [pair for pair in pairs if all(isinstance(text, str) and not is_conversation(text) for text in pair)]
    unrelated = [pair for pair in bare if not shared_prompt(cast(list[Text], pair))[0]]
    worded = [name for name in free if any(isinstance(row.get(name), str) and " " in row[name].strip() for row in rows)]
    if worded and 2 * len(unrelated) > len(rows):
        raise UserError(
            f"{file}: no column is named as a prompt. If {worded[0]} is one, add --columns prompt={worded[0]}. "
            f"If the replies stand alone, name only them: --columns {role}={sides[0]}."
        )


def _mapped(file: str, columns: list[str], options: Reading) -> dict[str, list[str]]:
    """What --columns says. Only `winner` may have several columns, joined by +."""
    mapped: dict[str, list[str]] = {}
    for given, wanted in options.columns.items():
        if (role := column_name(given)) not in ROLES:
            raise UserError(f"--columns: there is no field {given}.{suggest(role, ROLES)} They are {', '.join(ROLES)}.")
        mapped[role] = []
        for name in str(wanted).split("+") if role == "winner" else [str(wanted)]:
            place = position(name)
            if column_name(name) in columns:
                mapped[role].append(column_name(name))
            elif place is not None and 1 <= place <= len(columns):
                mapped[role].append(columns[place - 1])
            else:
                raise UserError(
                    f"{file} has no column {name}.{suggest(name, columns)} It has {', '.join(columns):.300}."
                )
    return mapped


def _kind(
    fields: dict[str, str], mapped: set[str], columns: list[str], voters: list[str], rows: list[Row]
) -> Kind | None:
    """None where there are replies to compare, but no sure way to compare them."""
    if not mapped & {"first", "second", "ranked", "replies", "response"} and {"chosen", "rejected"} & set(fields):
        return "pair" if {"chosen", "rejected"} <= set(fields) else None
    if not mapped & {"ranked", "replies", "response"} and {"first", "second"} & set(fields):
        if not {"first", "second"} <= set(fields) or any(as_list(rows[0].get(voter)) for voter in voters):
            return None
        endings = [fields[side][-1] for side in ("first", "second")]
        if not voters and "strength" not in fields:
            for stem in ("winner_model_", "score_", "score", "rating_", "rating"):
                if all(stem + ending in columns for ending in endings):
                    fields |= {"first_score": stem + endings[0], "second_score": stem + endings[1]}
        return "verdict" if voters or {"strength", "first_score"} & set(fields) else None
    if "ranked" in fields:
        return "ranked"
    if "replies" in fields:
        rated = any(isinstance(item, dict) for item in as_list(rows[0].get(fields["replies"])) or ())
        return "scored list" if rated or {"scores", "ranks"} & set(fields) else None
    if "response" in fields:
        return "scored" if "score" in fields else "demonstration"
    if voters and fields.get("winner") not in ("label", "labels"):
        return None
    turns = as_list(rows[0].get(fields.get("prompt", ""))) or [None]
    answered = is_turn(turns[-1]) and str(turns[-1].get("role", turns[-1].get("from"))).lower() in ("assistant", "gpt")
    return "demonstration" if answered else "prompt"


def _what_is_missing(fields: dict[str, str], voters: list[str], rows: list[Row], columns: list[str]) -> str:
    listed = f"Its columns are {', '.join(name[:30] for name in columns[:30])}."
    for one, other in (("chosen", "rejected"), ("rejected", "chosen"), ("first", "second"), ("second", "first")):
        if one in fields and other not in fields:
            return f"it has {one} replies but no {other} column. {listed} Name it: --columns {other}=NAME."
    if "first" in fields:
        sides = f"{fields['first']} and {fields['second']}"
        if voters:
            count = len(as_list(rows[0].get(voters[0])) or ())
            return (
                f"{voters[0]} holds {count} verdicts a row, and nothing says which two replies each compares. "
                "Write a row for each comparison, with two replies and one winner."
            )
        return (
            f"it has two replies, {sides}, but no winner column. {listed} Name it with --columns winner=NAME, "
            "or if the verdicts are in another file, join the two first."
        )
    if "replies" in fields:
        name = fields["replies"]
        return (
            f"{name} lists replies, but no scores or ranks order them. If the best is first: --columns ranked={name}."
        )
    if voters:
        return (
            f"it has a winner column, {voters[0]}, but not the two replies. {listed} Name them with "
            "--columns first=NAME,second=NAME, or if their text is in another file, join the two first."
        )
    return (
        f"no layout fits. {listed} Name its fields, as --columns prompt=NAME,chosen=NAME,rejected=NAME. "
        "Where there is no header, give positions from 1."
    )


def _name(kind: Kind, fields: dict[str, str], voters: list[str], row: Row) -> str:
    if kind == "pair":
        if fields["chosen"] == "preferred_output":
            return "OpenAI preferences"
        if "prompt" not in fields:
            return (
                "HH-RLHF transcripts" if is_transcript(row.get(fields["chosen"])) else "pairs with the prompt implied"
            )
        by_prompt = {"conversations": "ShareGPT pairs", "instruction": "Alpaca pairs"}
        return by_prompt.get(fields["prompt"], "prompt, chosen and rejected")
    if kind == "verdict":
        if fields["first"] == "human_ref_a":
            return "SHP"
        if not voters and "strength" in fields:
            return "HelpSteer preferences"
        return "two replies and their votes" if len(voters) > 1 else "two replies and a winner"
    return {"ranked": "ranked lists", "demonstration": "demonstrations", "prompt": "prompts"}.get(
        kind, "scored replies"
    )


def _all_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) or str(value).isdecimal() for value in values)


def _lists_replies(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)


def _repeats(prompt: Any, replies: list[Any]) -> bool:
    return isinstance(prompt, str) and all(isinstance(r, str) and r.startswith(prompt) and r != prompt for r in replies)
