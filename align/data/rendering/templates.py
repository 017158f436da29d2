"""From examples to the text that a model reads, and the parts of it that the assistant wrote."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from align.data.rendering import plain_formats
from align.data.rendering.chat_template import ChatTemplate, on_day
from align.data.rendering.markers import ANSWER, CALL, RESULT, SYSTEM, USER, Markers, Shape
from align.data.rendering.messages import with_results_linked
from align.data.rendering.reasoning import reasoning_of
from align.data.rendering.turn_format import TurnFormat
from align.data.skipped import BadRow
from align.records import Example, Message, Text, as_messages

_TWO_WORDS = re.compile(r"[!-\u2e7f][^\W\u2e80-\U0010ffff]")  # in a script that spaces its words
_WORD = re.compile(r"[A-Za-z0-9]+")
_TOOL_USE = (USER, CALL, RESULT, ANSWER)

Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ReplyText:
    """A prompt with a reply."""

    text: str
    spans: Sequence[Span] = ()  # of the characters that are to be trained
    tail: str | None = None  # where the reply is one trained turn, what follows its stop token


@dataclass(frozen=True, slots=True)
class ExampleText:
    prompt: str  # as it stands when a reply is to be sampled
    replies: list[ReplyText]
    thinking: bool = False  # a reply has reasoning, so the template's thinking is switched on


def is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


class Template:
    """A model's chat template, or the plain format if it has none. What it would drop from a row is refused.

    A reward model has only ever read whole conversations, so `for_scorer` renders them as the template does.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: Mapping[str, Any],
        day: date | None = None,
        stop_tokens: Collection[str] = (),
        for_scorer: bool = False,
    ) -> None:
        self.tokenizer, self.options = tokenizer, {"enable_thinking": False, **options}
        self.given = tokenizer.chat_template  # a tokenizer's attributes are slow to read
        self.day, self._stop_tokens, self._for_scorer = day or date.today(), stop_tokens, for_scorer
        self.with_plain_tools: str | None = None  # the template to save, once a row has needed the plain format
        self._loses = lru_cache(4096)(self._find_loss)

    def is_chat(self, example: Example) -> bool:
        """Otherwise a reply just continues the prompt's text."""
        return bool(self.given) or not isinstance(example.prompt, str)

    def stop_tokens(self) -> set[str]:
        """The tokens with which the template ends the assistant's turns."""
        formats = [self._for_chat, self._for_own_tools] if self.given else []
        return {ending.stop for each in formats if isinstance(each, TurnFormat) for ending in each.endings.values()}

    def turn_format(self, example: Example) -> TurnFormat:
        turns = (turn for text in (example.prompt, *example.replies) if not isinstance(text, str) for turn in text)
        if example.columns.get("tools") or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            found = self._for_own_tools or self._for_plain_tools
        else:
            found = self._for_chat
        if isinstance(found, str):
            raise BadRow(found)
        return found

    def render(self, example: Example) -> ExampleText:
        """Raises `BadRow` if part of the example cannot reach the text."""
        if not self.is_chat(example):
            return ExampleText(str(example.prompt), [_continued(example, reply) for reply in example.replies])
        form, tools = self.turn_format(example), example.columns.get("tools") or None
        prompt = as_messages(example.prompt, "user")
        replies = [as_messages(reply, "assistant") for reply in example.replies]
        thinking = any(reasoning_of(turn) for reply in replies for turn in reply)
        opening = form.conversation(_for_template(form, prompt), tools, True, thinking)
        shapes, tool_count = tuple(Shape.of(turn, with_reasoning=False) for turn in prompt), min(len(tools or ()), 2)
        renderings = []
        for reply in replies or [[]]:
            whole = shapes + tuple(Shape.of(turn, with_reasoning=True) for turn in reply)
            if reply and self._for_scorer and not self._loses(form, whole, None, tool_count):
                renderings.append(
                    ReplyText(form.conversation(_for_template(form, prompt + reply), tools, False, False))
                )
            elif lost := self._loses(form, whole, len(prompt), tool_count):
                raise BadRow(f"the chat template has no place for its {lost}")
            elif reply:
                renderings.append(_turn_by_turn(form, prompt, reply, tools, opening, thinking))
        return ExampleText(opening, renderings, thinking)

    def _find_loss(self, form: TurnFormat, shapes: tuple[Shape, ...], prompt: int | None, tools: int) -> str | None:
        """What is lost from a conversation of this shape: when the turns after `prompt` are the reply, or with None,
        when the template renders it whole.
        """
        markers = Markers()
        turns, schemas = markers.turns(shapes), markers.tools(tools) or None
        thinking = any(shape.reasons for shape in shapes)
        text = form.conversation(_for_template(form, turns), schemas, prompt == len(turns), thinking)  # it may refuse
        if prompt is not None and prompt < len(turns):
            opening = form.conversation(_for_template(form, turns[:prompt]), schemas, True, thinking)
            text = _turn_by_turn(form, turns[:prompt], turns[prompt:], schemas, opening, thinking, checked=False).text
        return markers.lost(text)

    @cached_property
    def _for_chat(self) -> TurnFormat | str:
        """Or why there is none."""
        source, problems = self._source(None), []
        for as_parts, preamble in product((False, True), ((), (SYSTEM,))):
            template = ChatTemplate(self.tokenizer, on_day(source, self.day), self.options, as_parts)
            try:
                return TurnFormat(template, self._stop_tokens, preamble)
            except BadRow as problem:
                problems.append(str(problem))
        return problems[0]

    @cached_property
    def _for_own_tools(self) -> TurnFormat | None:
        source = self._source(Markers().tools(1))
        needs = product((False, True), (None, list[Message]())) if "tool_calls" in source else ()
        return next(filter(None, (self._with_tools(source, new_ids, no_tools) for new_ids, no_tools in needs)), None)

    @cached_property
    def _for_plain_tools(self) -> TurnFormat | str:
        for source in plain_formats.with_plain_tools(self._source(None)):
            if form := self._with_tools(source):
                self.with_plain_tools = source
                return form
        chat = self._for_chat
        return chat if isinstance(chat, str) else "the chat template has no place for tools, not even as plain text"

    def _with_tools(
        self, source: str, new_ids: bool = False, no_tools: list[Message] | None = None
    ) -> TurnFormat | None:
        """The format of this template, if tools, a call and its result all reach the text."""
        if isinstance(chat := self._for_chat, str):
            return None
        template = ChatTemplate(self.tokenizer, on_day(source, self.day), self.options, chat.template.as_parts)
        try:
            form = TurnFormat(template, self._stop_tokens, chat.preamble, no_tools, new_ids, with_calls=True)
            lost = self._find_loss(form, (*chat.preamble, *_TOOL_USE), len(chat.preamble) + 1, 1)
        except BadRow:
            return None
        return None if lost else form

    def _source(self, tools: list[Message] | None) -> str:
        """A tokenizer may have another template for conversations with tools."""
        return self.tokenizer.get_chat_template(tools=tools) if self.given else plain_formats.CONVERSATION


def _continued(example: Example, reply: Text) -> ReplyText:
    prompt, turns = str(example.prompt), as_messages(reply, "assistant")
    said = "".join(turn["content"] for turn in turns)
    if any(reasoning_of(turn) and len(turn) > 2 for turn in turns) or any("tool_calls" in turn for turn in turns):
        raise BadRow("its reply has reasoning or tool calls, and its prompt is plain text. Give the prompt as messages")
    space = " " * bool(not example.exact and _TWO_WORDS.fullmatch(prompt[-1:] + said[:1]))
    return ReplyText(prompt + space + said, tail=None if all(turn.get("weight") == 0 for turn in turns) else "")


def _for_template(form: TurnFormat, turns: list[Message]) -> list[Message]:
    if max(map(len, turns)) == 2:
        return turns
    unweighted = [{name: value for name, value in turn.items() if name != "weight"} for turn in turns]
    return with_results_linked(unweighted, form.new_ids)


def _turn_by_turn(
    form: TurnFormat,
    prompt: list[Message],
    reply: list[Message],
    tools: Any,
    opening: str,
    thinking: bool,
    checked: bool = True,
) -> ReplyText:
    """The prompt as it is sampled from, then each assistant's turn as the model writes it, and what follows that."""
    given = prompt + reply
    turns = _for_template(form, given)
    places = [place for place in range(len(prompt), len(turns)) if turns[place]["role"] == "assistant"]
    first = places[0] if places else len(turns)
    text = opening if first == len(prompt) else form.conversation(turns[:first], tools, True, thinking)
    spans, tail = [], ""
    for place, following in zip(places, [*places[1:], len(turns)], strict=False):
        written, tail = form.turn(turns[place], turns[place - 1]["role"] == "tool", thinking)
        if checked:
            _require_every_word(turns[place], written)
        if is_trained(given[place]):
            spans.append((len(text), len(text) + len(written)))
        last = place + 1 == len(turns)
        text += written + (tail if last else form.between(turns[place], turns[place + 1 : following], thinking))
    return ReplyText(text, spans, tail if len(reply) == 1 and spans else None)


def _require_every_word(turn: Message, written: str) -> None:
    """Some templates cut a turn's text at a tag. They may also trim or escape it, which loses nothing."""
    reasoning = reasoning_of(turn)
    for part in (reasoning.text, reasoning.answer) if reasoning else (turn["content"],):
        if part.strip() not in written and not all(word in written for word in set(_WORD.findall(part))):
            raise BadRow("the chat template drops part of the assistant's text")
