"""What a model writes in its turn, and what its template writes between turns.

Templates rewrite a conversation as it grows: they drop old reasoning, move the system message, or change how a turn
ends. So no turn is looked for in a whole conversation's text. Each is rendered as the last turn of a short
conversation, where it stands just as the model must write it.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from align.data.rendering.chat_template import ChatTemplate
from align.data.rendering.markers import ANSWER, CALL, RESULT, USER, Markers, Shape
from align.data.rendering.messages import with_reasoning_as, with_results_linked
from align.data.rendering.reasoning import END_THINK, THINK, Reasoning, reasoning_of, without_reasoning_fields
from align.data.skipped import BadRow
from align.records import Message
from align.system.prefixes import shared_length

_MARKER = "zqturnqz"
_PART_OF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_NO_REASONING = re.compile(rf"\A\s*({THINK}\s*({END_THINK})?|{END_THINK})\s*")


@dataclass(frozen=True)
class Ending:
    """How a kind of turn ends."""

    stop: str  # the token on which the model stops
    tail: str = ""  # what the template puts after it, at the end of a conversation
    written: bool = True  # False where the template leaves the last turn open


@dataclass(frozen=True)
class Marks:
    """What stands before and after a part of a turn."""

    opening: str = ""
    closing: str = ""


THINK_MARKS = Marks(f"{THINK}\n", f"\n{END_THINK}\n\n")


@dataclass(frozen=True)
class _Context:
    """A short conversation that a turn can follow."""

    turns: list[Message]
    prompt: str  # as it stands when the turn is to be sampled
    start: int  # where a rendered turn begins. The prompt may go on, to open or close the reasoning


class TurnFormat:
    """`preamble` and `tools` are the least that the template needs. It raises `BadRow` if they are not enough."""

    def __init__(
        self,
        template: ChatTemplate,
        stop_tokens: Collection[str],
        preamble: Sequence[Shape] = (),
        tools: list[Message] | None = None,
        new_ids: bool = False,
        with_calls: bool = False,
    ) -> None:
        self.template, self.new_ids = template, new_ids
        self._stop_tokens, self.preamble, self._tools = stop_tokens, preamble, tools
        added = sorted(filter(str.strip, template.tokenizer.added_tokens_encoder), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._contexts: dict[tuple[bool, bool], _Context] = {}
        self._answer_marks: dict[bool, Marks] = {}
        kinds = [ANSWER, CALL] if with_calls else [ANSWER]
        self._reasoning = {bool(kind.calls): self._find_reasoning_marks(kind) for kind in kinds}
        self.endings: dict[bool, Ending] = {}  # as is the reasoning, by whether the turn has tool calls
        for kind in kinds:
            self.endings[bool(kind.calls)] = self._find_ending(kind)
        self.own_reasoning_marks = next(filter(None, self._reasoning.values()), None)
        self.reasoning_marks = self.own_reasoning_marks or THINK_MARKS

    def conversation(self, turns: Sequence[Message], tools: object, generation_prompt: bool, thinking: bool) -> str:
        """As the template itself renders it."""
        fields = self.own_reasoning_marks is not None
        return self.template([with_reasoning_as(turn, fields) for turn in turns], tools, generation_prompt, thinking)

    def turn(self, turn: Message, after_result: bool, thinking: bool) -> tuple[str, str]:
        """What the model writes after its prompt, up to its stop token; and what the template would put after that."""
        context, reasoning = self._context(after_result, thinking), reasoning_of(turn)
        calls = bool(turn.get("tool_calls"))
        if reasoning is None:
            text = self._as_last(context, turn, thinking)
        elif self._reasoning[calls]:
            text = self._as_last(context, with_reasoning_as(turn, fields=True), thinking)
        else:
            answer = without_reasoning_fields(turn) | {"content": reasoning.answer}
            text = self._after_reasoning(reasoning, self._as_last(context, answer, thinking))
        text = self._continuing(context, text, reasoning is not None)
        for ending in self.endings.values():
            if ending.written and text.endswith(ending.stop + ending.tail):
                return text.removesuffix(ending.tail), ending.tail
        return text + self.endings[calls].stop, ""

    def between(self, turn: Message, following: Sequence[Message], thinking: bool) -> str:
        """From the end of an assistant's turn, through the turns of others, to where the model writes again."""
        stand_in: Message = {"role": "assistant", "content": _MARKER}
        if calls := turn.get("tool_calls"):  # results refer to their calls
            last = calls[-1] | {"function": {"name": calls[-1]["function"]["name"], "arguments": {"x": _MARKER}}}
            stand_in = {"role": "assistant", "content": "", "tool_calls": [*calls[:-1], last]}
        before, ending = self._context(False, thinking).turns, self.endings[bool(calls)]
        closing = self.turn(stand_in, False, thinking)[0].partition(_MARKER)[2].removesuffix(ending.stop)
        text = self.template([*before, stand_in, *following], self._tools, True, thinking).partition(_MARKER)[2]
        text = text.removeprefix(closing)
        token = self._added_token.match(text)  # an earlier turn may end in another token than the last does
        return text[token.end() :] if token and (ending.written or token[0] == ending.stop) else text

    def answer_marks(self, after_result: bool) -> Marks:
        """The control tokens that the model writes around a plain answer, besides its stop and its reasoning's tags."""
        if after_result not in self._answer_marks:
            text, _ = self.turn({"role": "assistant", "content": _MARKER}, after_result, thinking=False)
            opening, _, closing = text.removesuffix(self.endings[False].stop).partition(_MARKER)
            marks = [mark if self._added_token.search(mark) else "" for mark in (opening, closing)]
            self._answer_marks[after_result] = Marks("" if END_THINK in opening else marks[0], marks[1])
        return self._answer_marks[after_result]

    def _context(self, after_result: bool, thinking: bool) -> _Context:
        if (after_result, thinking) not in self._contexts:
            markers = Markers()
            shapes = [*self.preamble, USER, *([CALL, RESULT] if after_result else [])]
            turns = with_results_linked(markers.turns(shapes), self.new_ids)
            last = markers.last
            prompt = self.template(turns, self._tools, True, thinking)
            answered = self.template([*turns, markers.turn(ANSWER)], self._tools, False, thinking)
            shared = prompt[: shared_length([prompt, answered])]
            if last not in shared or markers.last not in answered:
                raise BadRow("the chat template leaves out a turn's text, or rewrites the prompt once it has a reply")
            start = len(shared if shared == prompt else _PART_OF_A_TAG.sub("", shared))
            self._contexts[after_result, thinking] = _Context(turns, prompt, start)
        return self._contexts[after_result, thinking]

    def _as_last(self, context: _Context, turn: Message, thinking: bool) -> str:
        """The turn's text, from the end of its header. A reasoning tag that the prompt opens is part of it."""
        text = self.template([*context.turns, turn], self._tools, False, thinking)
        return text[self._header_end(context) :]

    def _header_end(self, context: _Context) -> int:
        header = context.prompt[: context.start]
        return header.rindex(THINK) if THINK in header[-40:] else context.start

    def _after_reasoning(self, reasoning: Reasoning, answer: str) -> str:
        """For a template that drops reasoning from this kind of turn."""
        marks, answer = self.reasoning_marks, _NO_REASONING.sub("", answer)
        block = reasoning.block if marks == THINK_MARKS else marks.opening + reasoning.text + marks.closing
        space = " " * answer.startswith(" ")
        return space + block + answer.removeprefix(space)

    def _continuing(self, context: _Context, text: str, reasons: bool) -> str:
        """The part of a turn's text that is left to write, once the prompt has opened or closed the reasoning."""
        begun, marks = context.prompt[self._header_end(context) :], self.reasoning_marks
        opened = begun.strip() == marks.opening.strip()
        if opened and not reasons and marks.closing.strip() not in text:
            text = marks.opening.strip() + marks.closing + _NO_REASONING.sub("", text)
        if text.startswith(begun):
            return text[len(begun) :]
        if opened:
            inside = text.lstrip().removeprefix(marks.opening.strip())
            return inside.lstrip("\n") if begun.endswith("\n") else inside
        if reasons:
            raise BadRow("it has reasoning, and the chat template leaves the model no room for any")
        return _NO_REASONING.sub("", text)

    def _find_reasoning_marks(self, kind: Shape) -> Marks | None:
        """None if the template drops reasoning from this kind of turn."""
        markers, context = Markers("zr"), self._context(False, True)
        (turn,) = with_results_linked([markers.turn(kind._replace(reasons=True))], self.new_ids)
        with suppress(BadRow):
            opening, found, rest = self._as_last(context, turn, True).partition(turn["reasoning_content"])
            if found and END_THINK in rest:
                return THINK_MARKS
            if found:
                return Marks(opening, rest.removesuffix(self._as_last(context, without_reasoning_fields(turn), True)))
        return None

    def _find_ending(self, kind: Shape) -> Ending:
        """The stop is an added token that follows the turn's text, and that no turn has inside it."""
        context = self._context(False, True)
        try:
            inside, closing, in_history = self._around(context, kind._replace(calls=2 * kind.calls))
        except BadRow:  # some take only one call in a turn
            inside, closing, in_history = self._around(context, kind)
        tokens = [token for token in self._added_token.findall(closing) if token not in inside]
        tokens = [token for token in tokens if token in in_history] or tokens
        if tokens:
            stops = {*self._stop_tokens, *(ending.stop for ending in self.endings.values())}
            stop = next((token for token in tokens if token in stops), tokens[-1 if kind.calls else 0])
            return Ending(stop, closing.partition(stop)[2])
        following = self._added_token.match(in_history.removeprefix(closing).lstrip())
        return Ending(following[0] if following else self.template.tokenizer.eos_token or "", written=False)

    def _around(self, context: _Context, kind: Shape) -> tuple[str, str, str]:
        """A last turn's text before and after its last marker, and what follows it once others have replied."""
        markers = Markers("zr")  # unlike the context's
        shapes = [kind._replace(reasons=bool(self._reasoning[bool(kind.calls)])), *([RESULT] * kind.calls or [USER])]
        turn, *others = with_results_linked(markers.turns(shapes), self.new_ids)
        text = self._as_last(context, turn, True)
        if (marker := max(markers.meanings, key=text.rfind)) not in text:
            raise BadRow("the chat template leaves out the assistant's turn")
        inside, _, closing = text.rpartition(marker)
        with suppress(BadRow):
            history = self.template([*context.turns, turn, *others], self._tools, True, True)
            return inside, closing, history.rpartition(marker)[2].partition(others[0]["content"])[0]
        return inside, closing, ""
