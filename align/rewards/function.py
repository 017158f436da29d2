"""A user's Python function as a reward."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from align.errors import UserError
from align.functions import AskingFunction
from align.records import Example, Response, as_messages, last_said


class FunctionReward:
    revision = ""

    def __init__(self, function: str | Callable[..., Any], settings: Mapping[str, Any]) -> None:
        self.function = AskingFunction(function, settings)
        self.functions = [self.function]

    def check(self, examples: Iterable[Example]) -> None:
        """Refuse, before any long work, a row that lacks a column that the function asks for."""
        for example in examples:
            self.function.check(_offered(Response(example, "")), example.place)

    def __call__(self, responses: Sequence[Response]) -> list[float]:
        return [self._score(response) for response in responses]

    def _score(self, response: Response) -> float:
        offered = _offered(response)
        where = f"on the reply {offered['response']!r:.200} to {response.example.place}"
        try:
            result = self.function(offered)
        except Exception as error:
            raise UserError(f"{self.function.name} raised {type(error).__name__}: {error}, {where}.") from error
        try:
            score = math.nan if isinstance(result, str | bytes) else float(result)
        except (TypeError, ValueError, OverflowError):
            score = math.nan
        if not abs(score) < 1e30:  # fp32 must hold it
            raise UserError(f"{self.function.name} returned {result!r:.60} {where}. A reward is one finite number.")
        return score


def _offered(response: Response) -> dict[str, Any]:
    example = response.example
    return {
        **example.columns,
        "prompt": last_said(example.prompt, "user"),
        "messages": as_messages(example.prompt, "user"),
        "response": last_said(response.reply, "assistant"),
        "tokens": list(response.tokens),
    }
