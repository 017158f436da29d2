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
class Delimiters:
    """The texts that stand before and after a part of a turn."""

    opening: str = ""
    closing: str = ""


THINK_TAGS = Delimiters(f"{THINK}\n", f"\n{END_THINK}\n\n")


@dataclass(frozen=True)
class _Context:
    """A short conversation that a turn can follow."""

    turns: list[Message]
    prompt: str  # as it stands when the turn is to be sampled
    start: int  # where a rendered turn begins. The prompt may go on, to open or close the reasoning


def _after_marker(text: str) -> str:
    return text.partition(_MARKER)[2]


class TurnFormat:
    """Finds out how a template writes the assistant's turns, and writes single turns in that way.

    `preamble` and `tools` are the least that the template needs. The constructor raises `BadRow` if they are not
    enough.
    """

    def __init__(
        self,
        template: ChatTemplate,
        stop_tokens: Collection[str],
        preamble: Sequence[Shape] = (),
        tools: list[Message] | None = None,
        new_ids: bool = False,
        with_calls: bool = False,
    ) -> None:
        self.template = template
        self.new_ids = new_ids
        self.preamble = preamble
        self._stop_tokens = stop_tokens
        self._tools = tools
        added = sorted(filter(str.strip, template.tokenizer.added_tokens_encoder), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._contexts: dict[tuple[bool, bool], _Context] = {}
        self._answer_delimiters: dict[bool, Delimiters] = {}
        kinds = [ANSWER, CALL] if with_calls else [ANSWER]
        # Both of these are keyed by whether the turn has tool calls.
        self._reasoning = {bool(kind.calls): self._find_reasoning_delimiters(kind) for kind in kinds}
        self.endings: dict[bool, Ending] = {}
        for kind in kinds:
            self.endings[bool(kind.calls)] = self._find_ending(kind)
        self.own_reasoning_delimiters = next(filter(None, self._reasoning.values()), None)
        self.reasoning_delimiters = self.own_reasoning_delimiters or THINK_TAGS

    def conversation(self, turns: Sequence[Message], tools: object, generation_prompt: bool, thinking: bool) -> str:
        """Return the whole conversation as the template itself renders it."""
        as_fields = self.own_reasoning_delimiters is not None
        prepared = [
            turn if len(turn) == 2 and "think>" not in turn["content"] else with_reasoning_as(turn, as_fields)
            for turn in turns
        ]
        return self.template(prepared, tools, generation_prompt, thinking)

    def turn(self, turn: Message, after_result: bool, thinking: bool) -> tuple[str, str]:
        """Return what the model writes, up to and with its stop token, and what the template puts after that."""
        context = self._context(after_result, thinking)
        reasoning = reasoning_of(turn)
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
        """Return the text from the end of an assistant's turn, through others' turns, to where it writes again."""
        stand_in: Message = {"role": "assistant", "content": _MARKER}
        if calls := turn.get("tool_calls"):  # results refer to their calls
            last = calls[-1] | {"function": {"name": calls[-1]["function"]["name"], "arguments": {"x": _MARKER}}}
            stand_in = {"role": "assistant", "content": "", "tool_calls": [*calls[:-1], last]}
        before = self._context(False, thinking).turns
        ending = self.endings[bool(calls)]
        written, _ = self.turn(stand_in, False, thinking)
        closing = _after_marker(written).removesuffix(ending.stop)
        conversation = self.template([*before, stand_in, *following], self._tools, True, thinking)
        text = _after_marker(conversation).removeprefix(closing)
        token = self._added_token.match(text)  # an earlier turn may end in another token than the last does
        return text[token.end() :] if token and (ending.written or token[0] == ending.stop) else text

    def answer_delimiters(self, after_result: bool) -> Delimiters:
        """Return the control tokens that the model writes around an answer, besides its stop and reasoning tags."""
        if after_result not in self._answer_delimiters:
            text, _ = self.turn({"role": "assistant", "content": _MARKER}, after_result, thinking=False)
            opening, _, closing = text.removesuffix(self.endings[False].stop).partition(_MARKER)
            if END_THINK in opening or not self._added_token.search(opening):
                opening = ""
            if not self._added_token.search(closing):
                closing = ""
            self._answer_delimiters[after_result] = Delimiters(opening, closing)
        return self._answer_delimiters[after_result]

    def _context(self, after_result: bool, thinking: bool) -> _Context:
        if (after_result, thinking) not in self._contexts:
            markers = Markers()
            shapes = [*self.preamble, USER]
            if after_result:
                shapes += [CALL, RESULT]
            turns = with_results_linked(markers.turns(shapes), self.new_ids)
            last = markers.last
            prompt = self.template(turns, self._tools, True, thinking)
            answered = self.template([*turns, markers.turn(ANSWER)], self._tools, False, thinking)
            shared = prompt[: shared_length([prompt, answered])]
            if last not in shared or markers.last not in answered:
                raise BadRow("the chat template leaves out a turn's text, or rewrites the prompt once it has a reply")
            start = len(shared if shared == prompt else _PART_OF_A_TAG.sub("", shared))
            header = prompt[:start]
            if THINK in header[-40:]:  # a reasoning tag that the header opens is part of the turn
                start = header.rindex(THINK)
            self._contexts[after_result, thinking] = _Context(turns, prompt, start)
        return self._contexts[after_result, thinking]

    def _as_last(self, context: _Context, turn: Message, thinking: bool) -> str:
        """Return the text of a turn that ends the conversation, from the end of its header."""
        text = self.template([*context.turns, turn], self._tools, False, thinking)
        return text[context.start :]

    def _after_reasoning(self, reasoning: Reasoning, answer: str) -> str:
        """Put the reasoning before a rendered answer, for a template that drops it from this kind of turn."""
        delimiters = self.reasoning_delimiters
        block = reasoning.block
        if delimiters != THINK_TAGS:
            block = delimiters.opening + reasoning.text + delimiters.closing
        answer = _NO_REASONING.sub("", answer)
        if answer.startswith(" "):  # the space belongs after the header
            return " " + block + answer[1:]
        return block + answer

    def _continuing(self, context: _Context, text: str, reasons: bool) -> str:
        """Return the part of a turn that is left to write, once the prompt has opened or closed the reasoning."""
        begun = context.prompt[context.start :]
        delimiters = self.reasoning_delimiters
        opened = begun.strip() == delimiters.opening.strip()
        if opened and not reasons and delimiters.closing.strip() not in text:
            text = delimiters.opening.strip() + delimiters.closing + _NO_REASONING.sub("", text)
        if text.startswith(begun):
            return text[len(begun) :]
        if opened:
            inside = text.lstrip().removeprefix(delimiters.opening.strip())
            return inside.lstrip("\n") if begun.endswith("\n") else inside
        if reasons:
            raise BadRow("it has reasoning, and the chat template leaves the model no room for any")
        return _NO_REASONING.sub("", text)

    def _find_reasoning_delimiters(self, kind: Shape) -> Delimiters | None:
        """Return what the template puts around reasoning, or None if it drops that from this kind of turn."""
        markers = Markers("zr")  # unlike the context's
        context = self._context(False, True)
        (turn,) = with_results_linked([markers.turn(kind._replace(reasons=True))], self.new_ids)
        with suppress(BadRow):
            opening, found, rest = self._as_last(context, turn, True).partition(turn["reasoning_content"])
            if found and END_THINK in rest:
                return THINK_TAGS
            if found:
                return Delimiters(
                    opening, rest.removesuffix(self._as_last(context, without_reasoning_fields(turn), True))
                )
        return None

    def _find_ending(self, kind: Shape) -> Ending:
        """Find the stop token: an added token that follows the turn's text, and that no turn has inside it."""
        context = self._context(False, True)
        try:
            inside, closing, in_history = self._around(context, kind._replace(calls=2 * kind.calls))
        except BadRow:  # some take only one call in a turn
            inside, closing, in_history = self._around(context, kind)
        tokens = [token for token in self._added_token.findall(closing) if token not in inside]
        tokens = [token for token in tokens if token in in_history] or tokens
        if tokens:
            stops = {*self._stop_tokens, *(ending.stop for ending in self.endings.values())}
            likeliest = tokens[-1] if kind.calls else tokens[0]
            stop = next((token for token in tokens if token in stops), likeliest)
            return Ending(stop, closing.partition(stop)[2])
        following = self._added_token.match(in_history.removeprefix(closing).lstrip())
        return Ending(following[0] if following else self.template.tokenizer.eos_token or "", written=False)

    def _around(self, context: _Context, kind: Shape) -> tuple[str, str, str]:
        """Return a last turn's text before and after its last marker, and what follows once others have replied."""
        markers = Markers("zr")  # unlike the context's
        keeps_reasoning = self._reasoning[bool(kind.calls)] is not None
        replies = [RESULT] * kind.calls if kind.calls else [USER]
        shapes = [kind._replace(reasons=keeps_reasoning), *replies]
        turn, *others = with_results_linked(markers.turns(shapes), self.new_ids)
        text = self._as_last(context, turn, True)
        marker = max(markers.meanings, key=text.rfind)
        if marker not in text:
            raise BadRow("the chat template leaves out the assistant's turn")
        inside, _, closing = text.rpartition(marker)
        with suppress(BadRow):
            history = self.template([*context.turns, turn, *others], self._tools, True, True)
            return inside, closing, history.rpartition(marker)[2].partition(others[0]["content"])[0]
        return inside, closing, ""
