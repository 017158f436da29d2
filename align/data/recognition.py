"""Recognising a table's layout from its first rows, or taking it from --columns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from align.data.columns import ROLES, SIDES, column_name, position
from align.data.conversations import as_text, is_transcript
from align.data.diagnoses import check_no_prompt_is_missed, what_is_missing
from align.data.layouts import Kind, Layout, Need, Row
from align.data.ledger import BadRow
from align.data.verdicts import winner_labels
from align.errors import UserError, suggest
from align.options.shared import Reading
from align.records import Text, as_messages

OPTIONAL = ("system", "probability", "margin")  # any row may bring these, so the first rows need not
CONVERSATIONS = ("messages", "conversations", "conversation", "context")
MORE_PROMPT = ("question", "query", "context", "instruction", "problem")  # beside another prompt, they add to it


def recognise(file: str, rows: list[Row], options: Reading, need: Need) -> Layout:
    """`rows` are the table's first ones, under their plain column names."""
    table = _Table(file, rows, options)
    table.claim_prompt()
    table.claim_replies()
    fields, voters, kind = table.fields, table.voters(), table.kind(need)
    if kind is None or ("prompt" not in fields and kind not in ("pair", "verdict")):
        if need != "prompts" or "prompt" not in fields:
            raise UserError(f"{file}: {what_is_missing(fields, voters, rows, table.columns)}")
        kind = "prompt"
    listed = f"Its columns are {', '.join(table.columns)}. --columns names the fields of another layout."
    if need == "preferences" and kind in ("demonstration", "prompt"):
        raise UserError(f"{file} holds {kind}s, but preferences are needed, such as chosen and rejected. {listed}")
    if need == "replies" and kind == "prompt":
        raise UserError(f"{file} holds prompts but no replies. {listed}")

    roles = {"pair": ["chosen", "rejected"], "verdict": ["first", "second"]}.get(kind, [])
    sides, prompt = [fields[role] for role in roles], fields.get("prompt", "")
    if not prompt and not set(roles) & set(table.mapped):
        check_no_prompt_is_missed(file, rows, sides, table.free, roles[0])
    votes = [vote for voter in voters for vote in table.values(voter)]
    return Layout(
        _name(kind, fields, voters, rows[0]),
        kind,
        {role: ROLES[role][0] for role in OPTIONAL} | fields,
        tuple(voters),
        winner_labels(sides, voters, votes, options.winner_values) if kind == "verdict" else {},
        repeats_prompt=bool(sides) and all(_begins(row.get(side), row.get(prompt)) for row in rows for side in sides),
        exact=any(str(row.get(name)).startswith(" ") for row in rows for name in (*sides, fields.get("response", ""))),
        no_prompts=all(value == "" for value in table.values(prompt)),
    )


class _Table:
    """Roles claim columns, those that --columns gives first."""

    def __init__(self, file: str, rows: list[Row], options: Reading) -> None:
        self.file, self.rows = file, rows
        self.columns = list(dict.fromkeys(name for row in rows for name in row))
        self.mapped = _mapped(file, self.columns, options)
        self.fields = {role: names[0] for role, names in self.mapped.items()}
        self.free = [name for name in self.columns if not any(name in names for names in self.mapped.values())]

    def values(self, name: str) -> list[Any]:
        return [row[name] for row in self.rows if row.get(name) is not None]

    def texts(self, name: str) -> list[Text]:
        """Those of a column's values that are words or messages."""
        texts = []
        for value in self.values(name):
            with suppress(BadRow):
                texts.append(as_text(value, name))
        return [text for text in texts if text and not str(text).isdecimal()]

    def claim(self, role: str, names: Sequence[str]) -> None:
        if role not in self.fields and (found := next((name for name in names if name in self.free), None)):
            self.fields[role] = found
            self.free.remove(found)

    def claim_prompt(self) -> None:
        """No part of the prompt may go missing: a second column is its earlier turns, or more of its text."""
        self.claim("prompt", [name for name in ROLES["prompt"] if self.texts(name)])
        self.claim("prompt", [name for name in ROLES["prompt"] if name not in CONVERSATIONS])
        self.claim("input", ROLES["input"])
        asked = self.texts(self.fields.get("prompt", ""))
        if "prompt" in self.mapped or not asked or not isinstance(asked[0], str):
            return
        for name in (name for name in CONVERSATIONS if name in self.free):
            if talks := [text for text in self.texts(name) if not isinstance(text, str)]:
                if any(turn["content"].strip() in asked[0] for turn in talks[0] if turn["role"] == "user"):
                    del self.fields["prompt"]  # the conversation has it, and more
                self.claim("history" if "prompt" in self.fields else "prompt", [name])
                return
        for name in (name for name in MORE_PROMPT if name in self.free and self.texts(name)):
            if not all(str(row.get(name, "")).strip() in str(row.get(self.fields["prompt"])) for row in self.rows):
                if "input" in self.fields and self.texts(self.fields["input"]):
                    raise UserError(
                        f"{self.file}: {self.fields['prompt']}, {self.fields['input']} and {name} may all be part of "
                        "the prompt. Join them, or pick with --columns prompt=NAME,input=NAME."
                    )
                self.fields.pop("input", None)
                self.claim("input", [name])

    def claim_replies(self) -> None:
        fields = self.fields
        for role in (role for role in ROLES if role != "prompt"):
            self.claim(role, ROLES[role])
        for first, second in SIDES:
            if not {"first", "second"} & set(fields) and first in self.free and second in self.free:
                fields |= {"first": first, "second": second}
        chosen = self.values(fields.get("chosen", ""))
        if "first" in fields and "chosen" not in self.mapped and chosen and all(len(str(v)) <= 12 for v in chosen):
            fields.setdefault("winner", fields.pop("chosen"))  # it only names a side
            fields.pop("rejected", None)
        if "strength" in fields and "strength" not in self.mapped and not self._is_helpsteer():
            fields.setdefault("winner", fields.pop("strength"))
        if "response" in fields and any(_lists_replies(value) for value in self.values(fields["response"])):
            fields.setdefault("ranked" if fields["response"] == "output" else "replies", fields.pop("response"))

    def _is_helpsteer(self) -> bool:
        """Elsewhere, a preference of 1 or 2 may name a side."""
        names = tuple(self.fields.get(role) for role in ("first", "strength", "prompt"))
        if names[0] not in ("response_1", "response1"):
            return False
        signed = any(str(value).startswith("-") for value in self.values(self.fields["strength"]))
        return signed or names[1] == "preference_strength" or names[2] == "context"

    def voters(self) -> list[str]:
        if "winner" in self.fields:
            return self.mapped.get("winner", [self.fields["winner"]])
        return [name for name in self.free if re.fullmatch(r"annotator_?\d+", name)]

    def kind(self, need: Need) -> Kind | None:
        """None where there are replies to compare, but no sure way to compare them."""
        fields, mapped, voters, row = self.fields, set(self.mapped), self.voters(), self.rows[0]
        if not mapped & {"first", "second", "ranked", "replies", "response"} and {"chosen", "rejected"} & set(fields):
            return "pair" if {"chosen", "rejected"} <= set(fields) else None
        if not mapped & {"ranked", "replies", "response"} and {"first", "second"} & set(fields):
            if not {"first", "second"} <= set(fields) or any(_is_list(row.get(voter)) for voter in voters):
                return None
            if not voters and "strength" not in fields:
                self._claim_side_scores()
            return "verdict" if voters or {"strength", "first_score"} & set(fields) or need == "replies" else None
        if "ranked" in fields:
            return "ranked"
        if "replies" in fields:
            listed = row.get(fields["replies"])
            rated = _is_list(listed) and str(listed).lstrip("[ \n").startswith("{")
            return "scored list" if rated or {"scores", "ranks"} & set(fields) else None
        last = [as_messages(text, "user")[-1]["role"] for text in self.texts(fields.get("prompt", ""))]
        if "response" not in fields and "assistant" not in last:
            return None if voters and voters[0] not in ("label", "labels") else "prompt"
        if "score" in fields:
            return "scored"
        marks = {str(vote).lower() for voter in voters for vote in self.values(voter)}
        return None if need != "replies" and marks and marks <= {"true", "false", "0", "1"} else "demonstration"

    def _claim_side_scores(self) -> None:
        for stem in ("winner_model_", "score_", "score", "rating_", "rating"):
            names = {f"{side}_score": stem + self.fields[side][-1] for side in ("first", "second")}
            if set(names.values()) <= set(self.columns):
                self.fields |= names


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


def _is_list(value: Any) -> bool:
    return str(value).lstrip().startswith("[")


def _lists_replies(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)


def _begins(reply: Any, prompt: Any) -> bool:
    return isinstance(prompt, str) and isinstance(reply, str) and reply.startswith(prompt)
