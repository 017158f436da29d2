"""Running a Jinja chat template on messages."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from align.data.skipped import BadRow
from align.errors import first_line
from align.records import Message
from align.system.transformers_private import template_environment

THINKING_ON = {"enable_thinking": True, "thinking": True}  # the two names that templates have for the switch

_COUNTERS = ("first", "last", "index", "index0")
_DATE_CODES = "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"


def reads_the_clock(source: str) -> bool:
    return "strftime_now" in source


def on_day(source: str, day: date) -> str:
    """The template with its clock stopped. Transformers passes no function to a template, so a macro replaces it."""
    if not reads_the_clock(source):
        return source
    values = {f"%{code}": day.strftime(f"%{code}") for code in _DATE_CODES if f"%{code}" in source}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    replacements = "".join(f".replace('{code}', {json.dumps(value)})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}{{ '' }}" + source


class ChatTemplate:
    """`variables` are what the template may read besides the conversation.

    With `as_parts`, each message's text is handed over as a list of one text part, as some multimodal templates need.
    """

    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any], as_parts: bool = False) -> None:
        self.tokenizer, self.source, self.variables, self.as_parts = tokenizer, source, variables, as_parts
        self._compiled: Any = None

    def __call__(self, turns: Sequence[Message], tools: Any, generation_prompt: bool, thinking: bool) -> str:
        """Raises `BadRow` if the template fails on these turns."""
        switches = THINKING_ON if thinking else {}
        text_only = tools is None and not self.as_parts and max(map(len, turns)) == 2
        if self.as_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        try:
            if self._compiled and text_only:
                return self._compiled(messages=turns, add_generation_prompt=generation_prompt, **switches)
            text = self.tokenizer.apply_chat_template(
                list(turns),
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **{**self.variables, **switches},
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template refuses it: {first_line(error)}") from error
        if self._compiled is None:
            self._compiled = False
            with suppress(ImportError):  # the compiler is private to Transformers
                self._compiled = self._compile() or False
        return text

    def _compile(self) -> Callable[..., str] | None:
        """The same template, for turns that are only a role and its text. On those, Transformers' own call spends half
        of its time making clean copies of what is clean already.
        """
        from jinja2.runtime import LoopContext

        if not all(isinstance(value, str | int | float | None) for value in self.variables.values()):
            return None
        sandbox = template_environment(self.source).overlay()
        guarded = sandbox.getattr

        def attribute(owner: Any, name: str) -> Any:
            """The sandbox's checks on `loop.first` cost as much as all the rest."""
            return getattr(owner, name) if type(owner) is LoopContext and name in _COUNTERS else guarded(owner, name)

        sandbox.getattr = attribute
        render = sandbox.from_string(self.source).render
        names = {"tools": None, "documents": None, **self.tokenizer.special_tokens_map, **self.variables}
        return lambda **conversation: render(names, **conversation)
