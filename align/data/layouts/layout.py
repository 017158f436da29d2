"""What a table's columns mean."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["pair", "verdict", "ranked", "scored list", "scored", "marked", "demonstration", "prompt"]
RequiredContent = Literal["prompts", "replies", "preferences", "anything"]  # that a command needs its data to hold
Row = dict[str, Any]

_PROMPT_ROLES = ("prompt", "input", "history")
_ROLES_BY_KIND = {
    "pair": (*_PROMPT_ROLES, "chosen", "rejected"),
    "verdict": (*_PROMPT_ROLES, "first", "second", "strength", "first_score", "second_score"),
    "ranked": (*_PROMPT_ROLES, "ranked"),
    "scored list": (*_PROMPT_ROLES, "replies", "scores", "ranks"),
    "scored": (*_PROMPT_ROLES, "response", "score", "label"),
    "marked": (*_PROMPT_ROLES, "response", "label"),
    "demonstration": (*_PROMPT_ROLES, "response"),
    "prompt": _PROMPT_ROLES,
}


@dataclass(frozen=True)
class Layout:
    name: str
    kind: Kind
    fields: dict[str, str]  # by role, the column that plays it
    voters: tuple[str, ...] = ()  # the columns that each name a winner
    labels: dict[str, float] = field(default_factory=dict)  # by a voter's label, the chance that the first reply won
    repeats_prompt: bool = False  # each reply's text begins with the prompt's
    exact: bool = False  # some of its replies begin with a space, so those that do not are meant not to
    no_prompts: bool = False  # its prompts are all empty, so an empty one is no slip
    late_labels: frozenset[str] = frozenset()  # columns that its first rows lack, and that may mark a later reply

    @property
    def compares(self) -> bool:
        return self.kind not in ("marked", "demonstration", "prompt")

    def columns(self) -> dict[str, str]:
        """Return the column of each role that this kind of layout reads."""
        voters = {"winner": "+".join(self.voters)} if self.voters and self.kind == "verdict" else {}
        return {role: self.fields[role] for role in _ROLES_BY_KIND[self.kind] if role in self.fields} | voters
