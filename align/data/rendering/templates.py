"""From examples to the text that a model reads, and the parts of it that the assistant wrote."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from itertools import pairwise, product
from typing import Any

from align.data.rendering import plain_formats
from align.data.rendering.chat_template import ChatTemplate, with_fixed_date
from align.data.rendering.markers import ANSWER, CALL, RESULT, SYSTEM, USER, Markers, Shape, shapes_of
from align.data.rendering.messages import have_only_text, with_results_linked
from align.data.rendering.reasoning import FIELDS, reasoning_of
from align.data.rendering.turn_format import TurnFormat
from align.data.skipped import BadRow
from align.records import Example, Message, Text, as_messages

_TWO_WORDS = re.compile(r"[!-\u2e7f][^\W\u2e80-\U0010ffff]")  # in a script that spaces its words
_WORD = re.compile(r"[^\W_]+")
_TOOL_USE = (USER, CALL, RESULT, ANSWER)

Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ReplyText:
    """The text of a prompt together with one of its replies."""

    text: str
    spans: Sequence[Span] = ()  # of the characters that are to be trained
    tail: str | None = None  # where the reply is one trained turn, what follows its stop token


@dataclass(frozen=True, slots=True)
class ExampleText:
    prompt: str  # as it stands when a reply is to be sampled
    replies: list[ReplyText]


def is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def has_reasoning(replies: Sequence[Text]) -> bool:
    for reply in replies:
        for turn in as_messages(reply, "assistant"):
            if reasoning_of(turn):
                return True
    return False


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
        self.tokenizer = tokenizer
        self.options = {"enable_thinking": False, **options}
        self.source = tokenizer.chat_template  # a tokenizer's attributes are slow to read
        self.day = day or date.today()
        self._stop_tokens = stop_tokens
        self._for_scorer = for_scorer
        self.source_with_plain_tools: str | None = None  # the template to save, once a row has needed the plain format
        self._lost_part = lru_cache(4096)(self._find_lost_part)

    def is_chat(self, example: Example) -> bool:
        """Return whether the example is a conversation. If it is not, a reply just continues the prompt's text."""
        return bool(self.source) or not isinstance(example.prompt, str) or bool(example.columns.get("tools"))

    def stop_tokens(self) -> set[str]:
        """Return the tokens with which the template ends the assistant's turns."""
        formats = [self._chat_format, self._own_tool_format] if self.source else []
        return {ending.stop for each in formats if isinstance(each, TurnFormat) for ending in each.endings.values()}

    def turn_format(self, example: Example) -> TurnFormat:
        """Return the format for this example, which depends on whether it has tools. Raise `BadRow` if none fits."""
        found = self._tool_format if _uses_tools(example) else self._chat_format
        if isinstance(found, str):
            raise BadRow(found)
        return found

    def render(self, example: Example) -> ExampleText:
        """Return the prompt's text, alone and with each reply. Raise `BadRow` if part of the example would be lost."""
        if not self.is_chat(example):
            return ExampleText(str(example.prompt), [_continuation(example, reply) for reply in example.replies])
        turn_format = self.turn_format(example)
        tools = example.columns.get("tools") or None
        tool_count = min(len(tools or ()), 2)
        thinking = has_reasoning(example.replies)
        prompt = as_messages(example.prompt, "user")
        prompt_text = turn_format.conversation(_as_template_input(turn_format, prompt), tools, True, thinking)
        prompt_shapes = shapes_of(prompt, with_reasoning=False)
        if not example.replies:
            self._refuse_if_lossy(turn_format, prompt_shapes, len(prompt), tool_count)
        replies = []
        for given in example.replies:
            reply = as_messages(given, "assistant")
            shapes = prompt_shapes + shapes_of(reply, with_reasoning=True)
            if self._for_scorer and not self._lost_part(turn_format, shapes, None, tool_count):
                turns = _as_template_input(turn_format, prompt + reply)
                replies.append(ReplyText(turn_format.conversation(turns, tools, False, False)))
            else:
                self._refuse_if_lossy(turn_format, shapes, len(prompt), tool_count)
                replies.append(_turn_by_turn(turn_format, prompt, reply, tools, prompt_text, thinking))
        return ExampleText(prompt_text, replies)

    def _refuse_if_lossy(
        self, turn_format: TurnFormat, shapes: tuple[Shape, ...], prompt_turns: int, tool_count: int
    ) -> None:
        if lost := self._lost_part(turn_format, shapes, prompt_turns, tool_count):
            raise BadRow(f"the chat template has no place for its {lost}")

    def _find_lost_part(
        self, turn_format: TurnFormat, shapes: tuple[Shape, ...], prompt_turns: int | None, tool_count: int
    ) -> str | None:
        """Name the part of a conversation of this shape that does not reach the text, or return None if all do.

        The turns after the first `prompt_turns` are the reply. With None, the template renders them all at once.
        """
        markers = Markers()
        turns = markers.turns(shapes)
        tools = markers.tools(tool_count) or None
        thinking = any(shape.reasons for shape in shapes)
        is_prompt_only = prompt_turns == len(turns)
        # The whole is rendered in any case, so that the template can refuse it.
        text = turn_format.conversation(_as_template_input(turn_format, turns), tools, is_prompt_only, thinking)
        if prompt_turns is not None and not is_prompt_only:
            prompt, reply = turns[:prompt_turns], turns[prompt_turns:]
            prompt_text = turn_format.conversation(_as_template_input(turn_format, prompt), tools, True, thinking)
            text = _turn_by_turn(turn_format, prompt, reply, tools, prompt_text, thinking, check_words=False).text
        return markers.lost(text)

    @cached_property
    def _chat_format(self) -> TurnFormat | str:
        """The format of conversations without tools, or else the reason why there is none."""
        source = self._source_for(None)
        problems = []
        for as_parts, preamble in product((False, True), ((), (SYSTEM,))):
            template = ChatTemplate(self.tokenizer, with_fixed_date(source, self.day), self.options, as_parts)
            try:
                return TurnFormat(template, self._stop_tokens, preamble)
            except BadRow as problem:
                problems.append(str(problem))
        return problems[0]

    @property
    def _tool_format(self) -> TurnFormat | str:
        return self._own_tool_format or self._plain_tool_format

    @cached_property
    def _own_tool_format(self) -> TurnFormat | None:
        """The template's own format for tools, if it has one."""
        source = self._source_for(Markers().tools(1))
        if "tool_calls" not in source:
            return None
        # Some templates demand ids of their own kind, and some fail unless `tools` is a list.
        for new_ids, no_tools in product((False, True), (None, list[Message]())):
            if turn_format := self._try_tool_format(source, new_ids, no_tools):
                return turn_format
        return None

    @cached_property
    def _plain_tool_format(self) -> TurnFormat | str:
        """The format that writes tools as plain text, or else the reason why there is none."""
        for source in plain_formats.with_plain_tools(self._source_for(None)):
            if turn_format := self._try_tool_format(source):
                self.source_with_plain_tools = source
                return turn_format
        chat = self._chat_format
        return chat if isinstance(chat, str) else "the chat template has no place for tools, not even as plain text"

    def _try_tool_format(
        self, source: str, new_ids: bool = False, no_tools: list[Message] | None = None
    ) -> TurnFormat | None:
        """Return this template's format if tools, a call and its result all reach the text, and otherwise None."""
        if isinstance(chat := self._chat_format, str):
            return None
        template = ChatTemplate(self.tokenizer, with_fixed_date(source, self.day), self.options, chat.template.as_parts)
        try:
            turn_format = TurnFormat(template, self._stop_tokens, chat.preamble, no_tools, new_ids, with_calls=True)
            lost = self._find_lost_part(turn_format, (*chat.preamble, *_TOOL_USE), len(chat.preamble) + 1, 1)
        except BadRow:
            return None
        return None if lost else turn_format

    def _source_for(self, tools: list[Message] | None) -> str:
        """Return the Jinja source. A tokenizer may have another one for conversations with tools."""
        return self.tokenizer.get_chat_template(tools=tools) if self.source else plain_formats.CONVERSATION


def _uses_tools(example: Example) -> bool:
    if example.columns.get("tools"):
        return True
    for text in (example.prompt, *example.replies):
        if not isinstance(text, str):
            for turn in text:
                if turn["role"] == "tool" or "tool_calls" in turn:
                    return True
    return False


def _continuation(example: Example, reply: Text) -> ReplyText:
    """Join a plain prompt and its reply, for a model with no template."""
    prompt = str(example.prompt)
    turn, *later_turns = as_messages(reply, "assistant")
    if later_turns or turn["role"] != "assistant" or any(turn.get(name) for name in (*FIELDS, "tool_calls")):
        raise BadRow(
            "its reply has reasoning, tool calls or further turns, and its prompt is plain text. "
            "Give the prompt as messages"
        )
    if not example.exact and _TWO_WORDS.fullmatch(prompt[-1:] + turn["content"][:1]):
        prompt += " "
    return ReplyText(prompt + turn["content"], tail="" if is_trained(turn) else None)


def _as_template_input(turn_format: TurnFormat, turns: list[Message]) -> list[Message]:
    """Return the turns without their weights, and with each tool's result linked to its call."""
    if have_only_text(turns):
        return turns
    unweighted = [{name: value for name, value in turn.items() if name != "weight"} for turn in turns]
    return with_results_linked(unweighted, turn_format.new_ids)


def _turn_by_turn(
    turn_format: TurnFormat,
    prompt: list[Message],
    reply: list[Message],
    tools: Any,
    prompt_text: str,
    thinking: bool,
    check_words: bool = True,
) -> ReplyText:
    """Render the prompt as it is for sampling, then each assistant's turn as the model writes it, and what follows."""
    weighted = prompt + reply
    turns = _as_template_input(turn_format, weighted)
    answers = [index for index in range(len(prompt), len(turns)) if turns[index]["role"] == "assistant"]
    boundaries = [*answers, len(turns)]
    text = prompt_text
    if boundaries[0] > len(prompt):  # the reply begins with someone else's turn
        text = turn_format.conversation(turns[: boundaries[0]], tools, True, thinking)
    spans = []
    tail = ""
    for index, next_answer in pairwise(boundaries):
        after_result = turns[index - 1]["role"] == "tool"
        written, tail = turn_format.turn(turns[index], after_result, thinking)
        if check_words:
            _require_every_word(turns[index], written)
        if is_trained(weighted[index]):
            spans.append((len(text), len(text) + len(written)))
        if index == len(turns) - 1:
            text += written + tail
        else:
            text += written + turn_format.between(turns[index], turns[index + 1 : next_answer], thinking)
    is_one_trained_turn = len(reply) == 1 and bool(spans)
    return ReplyText(text, spans, tail if is_one_trained_turn else None)


def _require_every_word(turn: Message, written: str) -> None:
    """Raise `BadRow` if the template cut the turn's text, as some do at a tag. Trimming or escaping loses nothing."""
    reasoning = reasoning_of(turn)
    for part in (reasoning.text, reasoning.answer) if reasoning else (turn["content"],):
        if part.strip() not in written and not all(word in written for word in set(_WORD.findall(part))):
            raise BadRow("the chat template drops part of the assistant's text")
