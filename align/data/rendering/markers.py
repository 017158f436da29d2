"""Conversations whose every text is a marker. Rendering one shows what a template keeps, and what it puts around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from align.data.rendering.reasoning import FIELDS, reasoning_of
from align.records import Message

_NAMES = {"system": "system message", "user": "user's turn", "assistant": "assistant's text", "tool": "tool's result"}


class Shape(NamedTuple):
    """The features of a turn that a template is likely to branch on."""

    role: str
    has_text: bool = True
    calls: int = 0
    reasons: bool = False


SYSTEM, USER, ANSWER, RESULT = Shape("system"), Shape("user"), Shape("assistant"), Shape("tool")
CALL = Shape("assistant", has_text=False, calls=1)
_TEXT_SHAPES = {shape.role: shape for shape in (SYSTEM, USER, ANSWER, RESULT)}


def shapes_of(turns: Sequence[Message], with_reasoning: bool) -> tuple[Shape, ...]:
    shapes = []
    for turn in turns:
        text = turn["content"]
        if len(turn) == 2 and text and "think>" not in text:  # as nearly all turns are
            shapes.append(_TEXT_SHAPES[turn["role"]])
            continue
        reasoning = reasoning_of(turn)
        has_text = bool(reasoning.answer if reasoning else text)
        calls = len(turn.get("tool_calls", ()))
        shapes.append(Shape(turn["role"], has_text, calls, with_reasoning and reasoning is not None))
    return tuple(shapes)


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
        """Return what the first marker that is missing from the text stands for, or None if none is."""
        return next((meaning for marker, meaning in self.meanings.items() if marker not in text), None)
