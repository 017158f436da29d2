"""Recognising a table's layout from its first rows, or taking it from --columns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from align.data.layouts.columns import MAYBE_LABELS, ROLES, SIDES, column_names
from align.data.layouts.conversations import as_text, is_transcript, is_turn
from align.data.layouts.diagnoses import check_no_prompt_is_missed, what_is_missing
from align.data.layouts.layout import Kind, Layout, RequiredContent, Row
from align.data.layouts.mapping import ColumnMapping, parts
from align.data.layouts.marks import ANSWERS, SENTIMENTS, are_marks, are_words, as_mark, as_word, is_blank
from align.data.layouts.verdicts import winner_labels
from align.data.skipped import BadRow
from align.errors import UserError
from align.records import Text, as_messages, last_said

OPTIONAL = ("system", "probability", "margin")  # any row may bring these, so the first rows need not
CONVERSATIONS = ("messages", "conversations", "conversation", "context")
MORE_PROMPT = ("question", "query", "context", "instruction", "problem")  # beside another prompt, they add to it


def recognise(
    file: str, rows: list[Row], mapping: ColumnMapping, winner_values: Sequence[str] | None, required: RequiredContent
) -> Layout:
    """`rows` are the table's first ones, under their plain column names."""
    rows = [mapping.extended(row) for row in rows]
    table = _Table(file, rows, mapping.roles)
    table.claim_prompt()
    table.claim_replies()
    table.claim_the_reply_beside_a_rejected_one()
    fields, voters, kind = table.fields, table.voters(), table.kind(required)
    if kind is None or ("prompt" not in fields and kind not in ("pair", "verdict")):
        if required != "prompts" or "prompt" not in fields:
            raise UserError(f"{file}: {what_is_missing(fields, voters, rows, table.columns)}")
        kind = "prompt"
    listed = f"Its columns are {', '.join(table.columns)}. --columns names the fields of another layout."
    if required == "preferences" and kind in ("demonstration", "prompt"):
        raise UserError(f"{file} holds {kind}s, but preferences are needed, such as chosen and rejected. {listed}")
    if required == "replies" and kind == "prompt":
        raise UserError(f"{file} holds prompts but no replies. {listed}")

    roles = {"pair": ["chosen", "rejected"], "verdict": ["first", "second"]}.get(kind, [])
    sides, prompt = [fields[role] for role in roles], fields.get("prompt", "")
    if not prompt and not set(roles) & set(table.mapped):
        check_no_prompt_is_missed(file, rows, sides, table.free, roles[0])
    votes = [vote for voter in voters for vote in table.values(voter)]
    return Layout(
        _name(kind, fields, voters, rows[0]),
        kind,
        {role: "" if role in table.unplayed else ROLES[role][0] for role in OPTIONAL} | fields,
        tuple(voters),
        winner_labels(sides, voters, votes, winner_values) if kind == "verdict" else {},
        repeats_prompt=bool(sides) and all(_begins(row.get(side), row.get(prompt)) for row in rows for side in sides),
        exact=any(str(row.get(name)).startswith(" ") for row in rows for name in (*sides, fields.get("response", ""))),
        no_prompts=all(value == "" for value in table.values(prompt)),
        late_labels=table.late_labels() if kind == "demonstration" else frozenset(),
    )


class _Table:
    """Roles claim columns, those that --columns gives first."""

    def __init__(self, file: str, rows: list[Row], roles: dict[str, list[str]]) -> None:
        self.file, self.rows = file, rows
        self.columns = column_names(rows)
        self.mapped = {role: names for role, names in roles.items() if names}
        self.unplayed = set(roles) - set(self.mapped)
        self.fields = {role: names[0] for role, names in self.mapped.items()}
        taken = {name for names in self.mapped.values() for name in names}
        self.free = [name for name in self.columns if name not in taken]

    def values(self, name: str) -> list[Any]:
        return [row[name] for row in self.rows if row.get(name) is not None]

    def filled(self, name: str) -> list[Any]:
        return [value for value in self.values(name) if not is_blank(value)]

    def texts(self, name: str) -> list[Text]:
        """Those of a column's values that are words or messages."""
        texts = []
        for value in self.values(name):
            with suppress(BadRow):
                texts.append(as_text(value, name))
        return [text for text in texts if text and not str(text).isdecimal()]

    def _has_turns(self, name: str) -> bool:
        return any(is_turn(item) for value in self.values(name) for item in parts(value).values())

    def claim(self, role: str, names: Sequence[str]) -> None:
        if role in self.fields or role in self.unplayed:
            return
        if found := next((name for name in names if name in self.free), None):
            self.fields[role] = found
            self.free.remove(found)

    def claim_prompt(self) -> None:
        """No part of the prompt may go missing: a second column is its earlier turns, or more of its text."""
        self.claim("prompt", [name for name in ROLES["prompt"] if self.texts(name)])
        self.claim("prompt", [name for name in ROLES["prompt"] if name not in CONVERSATIONS])
        self.claim("prompt", [name for name in CONVERSATIONS if self._has_turns(name)])  # broken, as its rows will say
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

    def claim_the_reply_beside_a_rejected_one(self) -> None:
        """With no chosen column, the winner is the row's response, or the last message of its conversation."""
        fields = self.fields
        if "chosen" in fields or "rejected" not in fields:
            return
        if all(as_word(value) in ANSWERS for value in self.filled(fields["rejected"])):
            return  # it is a flag, and holds no replies
        if "response" in fields and "response" not in self.mapped:
            fields["chosen"] = fields.pop("response")
        elif self._prompts_end_in_replies() and "history" not in fields:
            fields["chosen"] = fields.pop("prompt")

    def _prompts_end_in_replies(self) -> bool:
        column = self.fields.get("prompt", "")
        if not (prompts := self.texts(column)):
            return self._has_turns(column)  # they are all broken, and only reading the rows can say how
        return any(as_messages(text, "user")[-1]["role"] == "assistant" for text in prompts)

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

    def kind(self, required: RequiredContent) -> Kind | None:
        """None where there are replies to compare, but no sure way to compare them."""
        fields, mapped, voters, row = self.fields, set(self.mapped), self.voters(), self.rows[0]
        if not mapped & {"first", "second", "ranked", "replies", "response"} and {"chosen", "rejected"} & set(fields):
            return "pair" if {"chosen", "rejected"} <= set(fields) else None
        if not mapped & {"ranked", "replies", "response"} and {"first", "second"} & set(fields):
            if not {"first", "second"} <= set(fields) or any(_is_list(row.get(voter)) for voter in voters):
                return None
            if not voters and "strength" not in fields:
                self._claim_side_scores()
            return "verdict" if voters or {"strength", "first_score"} & set(fields) or required == "replies" else None
        if "ranked" in fields:
            return "ranked"
        if "replies" in fields:
            listed = row.get(fields["replies"])
            rated = _is_list(listed) and str(listed).lstrip("[ \n").startswith("{")
            return "scored list" if rated or {"scores", "ranks"} & set(fields) else None
        if "response" not in fields and not self._prompts_end_in_replies():
            return None if voters and voters[0] not in ("label", "labels") else "prompt"
        if required in ("preferences", "anything"):
            self._claim_label(required)
        elif required == "prompts":  # only so that a new reply does not inherit the mark, so a doubt stops nothing
            with suppress(UserError):
                self._claim_label(required)
        return "scored" if "score" in fields else "marked" if "label" in fields else "demonstration"

    def _claim_label(self, required: RequiredContent) -> None:
        """Find the column that marks each row's one reply as good or bad, if there is one."""
        fields = self.fields
        if "label" in fields or "label" in self.unplayed:
            return
        if "score" in fields:
            scores = self.filled(fields["score"])
            are_thumbs = are_words(scores) or fields["score"] in (*ROLES["label"], *MAYBE_LABELS)
            if are_thumbs and are_marks(scores):
                fields["label"] = fields.pop("score")
                return
            if required == "preferences":
                return
        others = {name for role, name in fields.items() if role != "winner"}
        names = [name for name in (*self.voters(), *MAYBE_LABELS) if name not in others]
        label = next((name for name in names if self._may_mark_replies(name)), None)
        if label is None:
            return
        words = self._replies_and_labels(label)
        are_answers = all(reply in ANSWERS and as_mark(reply) == as_mark(word) for reply, word in words)
        are_classes = "score" in fields and not are_words(self.filled(label))  # as when sampled from labelled texts
        if are_answers or are_classes:
            raise UserError(
                f"{self.file}: {label} may mark each reply as good or bad, or may say something else, such as the "
                f"right answer. If it marks them, add --columns label={label}. If not, add --columns label=none."
            )
        fields["label"] = label

    def _may_mark_replies(self, name: str) -> bool:
        """A classification task's labels do not: they are sentiments, or are what the replies say."""
        if not are_marks(self.filled(name)):
            return False
        words = self._replies_and_labels(name)
        is_sentiment = name in ("label", "labels") and any(word in SENTIMENTS for _, word in words)
        return not is_sentiment and any(reply != word for reply, word in words)

    def _replies_and_labels(self, name: str) -> list[tuple[str, str]]:
        """Each row's reply and its value in this column, as plain words."""
        column, words = self.fields.get("response") or self.fields["prompt"], []
        for row in self.rows:
            with suppress(BadRow):
                words.append(
                    (as_word(last_said(as_text(row.get(column), column), "assistant")), as_word(row.get(name)))
                )
        return words

    def late_labels(self) -> frozenset[str]:
        names = () if "label" in self.unplayed else (*ROLES["label"], *MAYBE_LABELS)
        return frozenset(name for name in names if not self.filled(name))

    def _claim_side_scores(self) -> None:
        for stem in ("winner_model_", "score_", "score", "rating_", "rating"):
            names = {f"{side}_score": stem + self.fields[side][-1] for side in ("first", "second")}
            if set(names.values()) <= set(self.columns):
                self.fields |= names


def _name(kind: Kind, fields: dict[str, str], voters: list[str], row: Row) -> str:
    if kind == "pair":
        if fields["chosen"] == "preferred_output":
            return "OpenAI preferences"
        if fields["chosen"] in CONVERSATIONS:
            return "conversations and a rejected reply"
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
    names = {
        "ranked": "ranked lists",
        "marked": "replies marked good or bad",
        "demonstration": "demonstrations",
        "prompt": "prompts",
    }
    return names.get(kind, "scored replies")


def _is_list(value: Any) -> bool:
    return str(value).lstrip().startswith("[")


def _lists_replies(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)


def _begins(reply: Any, prompt: Any) -> bool:
    return isinstance(prompt, str) and isinstance(reply, str) and reply.startswith(prompt)
