"""Conversations whose every text is a marker. Rendering one shows what a template keeps, and what it puts around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from align.data.rendering.reasoning import FIELDS, reasoning_of
from align.records import Message

_NAMES = {"system": "system message", "user": "user's turn", "assistant": "assistant's text", "tool": "tool's result"}


class Shape(NamedTuple):
    """All of a turn that a template is likely to branch on."""

    role: str
    has_text: bool = True
    calls: int = 0
    reasons: bool = False

    @classmethod
    def of(cls, turn: Message, with_reasoning: bool) -> "Shape":
        reasoning = reasoning_of(turn)
        text = reasoning.answer if reasoning else turn["content"]
        return cls(turn["role"], bool(text), len(turn.get("tool_calls", ())), with_reasoning and bool(reasoning))


SYSTEM, USER, ANSWER, RESULT = Shape("system"), Shape("user"), Shape("assistant"), Shape("tool")
CALL = Shape("assistant", has_text=False, calls=1)


class Markers:
    """Makes turns and tools out of new markers, and remembers what each stands for."""

    def __init__(self, prefix: str = "zq") -> None:
        self.prefix = prefix
        self.meanings: dict[str, str] = {}

    def new(self, meaning: str) -> str:
        marker = f"{self.prefix}{len(self.meanings)}qz"
        self.meanings[marker] = meaning
        return marker

    @property
    def last(self) -> str:
        return next(reversed(self.meanings))

    def turn(self, shape: Shape) -> Message:
        turn: Message = {"role": shape.role}
        if shape.reasons:
            turn |= dict.fromkeys(FIELDS, self.new("reasoning"))
        turn["content"] = self.new(_NAMES[shape.role]) if shape.has_text else ""
        if shape.calls:
            turn["tool_calls"] = [self._call(number) for number in range(shape.calls)]
        return turn

    def turns(self, shapes: Sequence[Shape]) -> list[Message]:
        return [self.turn(shape) for shape in shapes]

    def _call(self, number: int) -> dict[str, Any]:
        meaning = "second tool call in one turn" if number else "tool call"
        return {"type": "function", "function": {"name": self.new(meaning), "arguments": {"x": self.new(meaning)}}}

    def tools(self, count: int) -> list[dict[str, Any]]:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        functions = [{"name": self.new("tools"), "description": "x", "parameters": parameters} for _ in range(count)]
        return [{"type": "function", "function": function} for function in functions]

    def lost(self, text: str) -> str | None:
        """What the first marker that is not in the text stands for."""
        return next((meaning for marker, meaning in self.meanings.items() if marker not in text), None)
