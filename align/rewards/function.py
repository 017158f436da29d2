"""A Python function as a reward: on one reply or a batch of them, for a number each or one a token."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from align import processes
from align.errors import RewardFailed, UserError, suggest
from align.functions import BUILT_IN, AskingFunction
from align.records import Example, Response, as_messages, by_prompt, last_said
from align.rewards import built_in

PLURALS = {"prompt": "prompts", "response": "responses"}

Score = float | list[float]


class FunctionReward:
    """One that asks for `responses` takes a batch: every argument but its settings is then a list."""

    def __init__(self, function: str | Callable[..., Any], settings: Mapping[str, Any]) -> None:
        self.ours = isinstance(function, str) and function.lower().startswith(BUILT_IN)
        self.function = AskingFunction(_built_in(str(function)) if self.ours else function, settings)
        self.name, self.batched = self.function.name, "responses" in self.function.names

    def check(self, examples: Iterable[Example]) -> None:
        for example in examples:
            self.function.check(self._offered([Response(example, "")]), example.place)
            if self.ours:  # trying it costs nothing, and has no side effect
                self._score([Response(example, "")])

    def __call__(self, responses: Sequence[Response]) -> list[Score]:
        """Each process scores its share of the prompts."""

        def work(groups: Sequence[list[Response]]) -> list[Score]:
            own = [response for group in groups for response in group]
            return self._score(own) if self.batched else [self._score([response])[0] for response in own]

        return processes.spread(work, by_prompt(responses))

    def _offered(self, responses: Sequence[Response]) -> dict[str, Any]:
        rows = [
            {
                **response.example.columns,
                "prompt": last_said(response.example.prompt, "user"),
                "messages": as_messages(response.example.prompt, "user"),
                "response": last_said(response.reply, "assistant"),
                "tokens": list(response.tokens),
            }
            for response in responses
        ]
        if not self.batched:
            return rows[0]
        names = dict.fromkeys(name for row in rows for name in row)
        return {PLURALS.get(name, name): [row.get(name) for row in rows] for name in names}

    def _score(self, responses: Sequence[Response]) -> list[Score]:
        try:
            result = self.function(self._offered(responses))
        except Exception as error:
            if len(responses) > 1:  # name the reply at fault, if one fails alone
                for response in responses:
                    self._score([response])
            where = _where(responses[0]) + f" and {len(responses) - 1} more" * (len(responses) > 1)
            raise RewardFailed(f"{self.name} raised {type(error).__name__}: {error}, {where}.") from error
        results = _plain(result) if self.batched else [result]
        if not isinstance(results, list) or len(results) != len(responses):
            raise RewardFailed(
                f"{self.name} returned {result!r:.60} for {len(responses)} replies. Return one for each."
            )
        return [self._checked(_plain(each), response) for each, response in zip(results, responses, strict=True)]

    def _checked(self, result: Any, response: Response) -> Score:
        by_token = isinstance(result, list) and len(result) == len(response.tokens) > 0
        numbers = [_number(each) for each in (result if by_token else [result])]
        if not all(abs(number) < 1e30 for number in numbers):  # fp32 must hold it
            tokens = f", or one for each of its {len(response.tokens)} tokens" * bool(response.tokens)
            raise RewardFailed(
                f"{self.name} returned {result!r:.60} {_where(response)}. A reward is one finite number{tokens}."
            )
        return numbers if by_token else numbers[0]


def _built_in(name: str) -> Callable[..., Any]:
    known = {BUILT_IN + function.__name__: function for function in built_in.ALL}
    if (wanted := name.lower().replace("-", "_")) not in known:
        raise UserError(f"There is no reward {name}. There are {', '.join(known)}.{suggest(wanted, known)}")
    return known[wanted]


def _where(response: Response) -> str:
    return f"on the reply {last_said(response.reply, 'assistant')!r:.200} to {response.example.place}"


def _plain(result: Any) -> Any:
    return result.tolist() if hasattr(result, "tolist") else list(result) if isinstance(result, tuple) else result


def _number(result: Any) -> float:
    try:
        return math.nan if isinstance(result, str | bytes) else float(result)
    except (TypeError, ValueError, OverflowError):
        return math.nan
