"""Running a Jinja chat template on messages."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from align.data.rendering.messages import have_only_text
from align.data.skipped import BadRow
from align.errors import first_line
from align.records import Message
from align.system.transformers_private import template_environment

THINKING_ON = {"enable_thinking": True, "thinking": True}  # the two names that templates have for the switch

_COUNTERS = ("first", "last", "index", "index0")
_DATE_CODES = "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"


def uses_date(source: str) -> bool:
    return "strftime_now" in source


def with_fixed_date(source: str, day: date) -> str:
    """Return the template with `day` for today. Transformers passes no function to a template, so a macro replaces
    `strftime_now`.
    """
    if not uses_date(source):
        return source
    values = {f"%{code}": day.strftime(f"%{code}") for code in _DATE_CODES if f"%{code}" in source}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    replacements = "".join(f".replace('{code}', {json.dumps(value)})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}{{ '' }}" + source


class ChatTemplate:
    """A Jinja chat template that can be called on turns. It may read `variables` besides the conversation.

    With `as_parts`, each message's text is handed over as a list of one text part, as some multimodal templates need.
    """

    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any], as_parts: bool = False) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.variables = variables
        self.as_parts = as_parts
        self._compiled: Callable[..., str] | None = None
        self._tried_compiling = False

    def __call__(self, turns: Sequence[Message], tools: Any, generation_prompt: bool, thinking: bool) -> str:
        """Return the conversation's text. Raise `BadRow` if the template fails on these turns."""
        switches = THINKING_ON if thinking else {}
        text_only = tools is None and not self.as_parts and have_only_text(turns)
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
        if not self._tried_compiling:
            self._tried_compiling = True
            with suppress(ImportError):  # the compiler is private to Transformers
                self._compiled = self._compile()
        return text

    def _compile(self) -> Callable[..., str] | None:
        """Return a faster form of the template, for turns that are only a role and its text.

        On those, Transformers' own call spends half of its time making clean copies of what is clean already.
        """
        from jinja2.runtime import LoopContext

        if not all(isinstance(value, str | int | float | None) for value in self.variables.values()):
            return None
        sandbox = template_environment(self.source).overlay()
        guarded = sandbox.getattr

        def attribute(owner: Any, name: str) -> Any:
            """Read `loop.first` and its like directly. The sandbox's checks on them cost as much as all the rest."""
            return getattr(owner, name) if type(owner) is LoopContext and name in _COUNTERS else guarded(owner, name)

        sandbox.getattr = attribute
        template = sandbox.from_string(self.source)
        names = {"tools": None, "documents": None, **self.tokenizer.special_tokens_map, **self.variables}
        # Jinja copies the globals for each rendering, which is far quicker from a dictionary than from its ChainMap.
        template.globals = {**template.globals, **names}
        return template.render
