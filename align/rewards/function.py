"""A Python function as a reward: what it is given, and what it may return."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from align.data.layouts.columns import column_name
from align.errors import RewardFailed, UserError, suggest
from align.records import Example, Response, last_said
from align.rewards import arguments, built_in
from align.system.functions import BUILT_IN, UserFunction
from align.system.watchdog import current_run

Score = float | list[float] | None  # for the reply, for each of its tokens, or None where the reward does not apply
Logged = dict[str, list[float]]  # what a function passed to `log_metric`, by name

# Other libraries pass the reply under these names. Here they could only be columns of the data.
MISTAKEN_FOR_THE_REPLY = ("completion", "reply", "output", "generation", "solution_str")


class FunctionReward:
    """The name by which a function asks for the reply selects its conventions.

    `response` is one reply, `responses` is a batch, and `completions` or `completion_ids` is a batch as TRL passes it.
    """

    def __init__(self, function: str | Callable[..., Any], settings: Mapping[str, Any], steps: int = 1) -> None:
        """`steps` is the length of the run, which a function may ask for before training has begun."""
        self.is_built_in = isinstance(function, str) and function.lower().startswith(BUILT_IN)
        self.function = UserFunction(_built_in(str(function)) if self.is_built_in else function, settings)
        self.name = self.function.name
        names = self.function.names
        self.follows_trl = "completions" in names or (
            bool(names & {"completion_ids", "prompts"}) and not names & {"response", "responses"}
        )
        self.batched = self.follows_trl or "responses" in names
        self._steps = steps
        self._columns: list[str] = []
        self._spellings: set[str] = set()
        self._settings = settings

    def _require_the_reply(self) -> None:
        """A function without any parameters is let through: it can only be meant as a constant or random control."""
        function, settings = self.function, self._settings
        if self.follows_trl:
            reply_names = {"completions", "completion_ids"}
        else:
            reply_names = {"responses" if self.batched else "response", "tokens"}
        if hidden := sorted(reply_names & set(settings)):
            raise UserError(f"--settings {hidden[0]} would hide the reply from {self.name}. Rename the setting.")
        if function.names & reply_names or not function.has_parameters:
            return
        mistaken = [name for name in MISTAKEN_FOR_THE_REPLY if name in function.names and name not in settings]
        if function.takes_all and not mistaken:
            return
        cause = f": {mistaken[0]} can only be a column of the data" if mistaken else ""
        raise UserError(
            f"{self.name} never sees the reply{cause}. Ask for response, for responses to get a batch, "
            "or for completions to get a batch as TRL passes it."
        )

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse a function that cannot score these rows, and note which columns they have."""
        if self.function.names.intersection(MISTAKEN_FOR_THE_REPLY):
            self._require_the_reply()  # first, because it says more than that there is no such column
        self._columns = list(dict.fromkeys(name for example in examples for name in example.columns))
        if self.follows_trl:  # its `**kwargs` has the columns under their own names
            self._spellings = {name for example in examples for name in example.spellings}
        for example in examples:
            responses = [Response(example, "")]
            offered = self.offered(responses, {})
            self.function.check(offered, example.place)
            if self.is_built_in:  # trying it costs nothing, and has no side effect
                try:
                    self.function(offered)
                except Exception as error:
                    raise self.failure(error, responses) from error
        self._require_the_reply()

    def offered(self, responses: Sequence[Response], logged: Logged) -> dict[str, Any]:
        """Return the arguments for one call. What the function passes to `log_metric` lands in `logged`."""

        def log_metric(name: str, value: float) -> None:
            if math.isfinite(value):
                logged.setdefault(name, []).append(float(value))

        if self.follows_trl:
            offered = arguments.as_in_trl(responses, self._columns, self._trainer_state(), log_metric)
        else:
            offered = arguments.of_a_batch(responses) if self.batched else arguments.of_one_reply(responses[0])
        for name in (self.function.names | self._spellings) - set(offered):  # such as `Answer` for `answer`
            column = column_name(name)
            if column in offered and column in self._columns:
                values = [response.example.columns.get(column) for response in responses]
                offered[name] = values if self.batched else values[0]
        return offered

    def _trainer_state(self) -> arguments.TrainerState:
        run = current_run.get()
        if run is None:
            return arguments.TrainerState(0, self._steps)
        return arguments.TrainerState(run.learner.done, run.learner.steps)

    def failure(self, error: BaseException, responses: Sequence[Response]) -> RewardFailed:
        return RewardFailed(f"{self.name} raised {type(error).__name__}: {error}, {where(responses)}.")

    def scores(self, result: Any, responses: Sequence[Response]) -> list[Score]:
        """Turn what one call returned into a checked score for each of its replies."""
        results = _plain(result) if self.batched else [result]
        if not isinstance(results, list) or len(results) != len(responses):
            raise RewardFailed(
                f"{self.name} returned {result!r:.60} for {len(responses)} replies. Return one for each."
            )
        return [self._checked(_plain(each), response) for each, response in zip(results, responses, strict=True)]

    def _checked(self, result: Any, response: Response) -> Score:
        if result is None and self.follows_trl:  # elsewhere it is more likely a forgotten `return`
            return None
        by_token = isinstance(result, list) and len(result) == len(response.tokens) > 0
        numbers = [_number(each) for each in (result if by_token else [result])]
        if not all(abs(number) < 1e30 for number in numbers):  # fp32 must hold it
            tokens = f", or one for each of its {len(response.tokens)} tokens" if response.tokens else ""
            none = ", or None where it does not apply" if self.follows_trl else ""
            raise RewardFailed(
                f"{self.name} returned {result!r:.60} {where([response])}. A reward is one finite number{tokens}{none}."
            )
        return numbers if by_token else numbers[0]


def where(responses: Sequence[Response]) -> str:
    """Return the words by which a message names the replies of one call."""
    first = responses[0]
    others = f" and {len(responses) - 1} more" if len(responses) > 1 else ""
    return f"on the reply {last_said(first.reply, 'assistant')!r:.200} to {first.example.place}{others}"


def _built_in(name: str) -> Callable[..., Any]:
    known = {BUILT_IN + function.__name__: function for function in built_in.ALL}
    if (wanted := name.lower().replace("-", "_")) not in known:
        raise UserError(f"There is no reward {name}. There are {', '.join(known)}.{suggest(wanted, known)}")
    return known[wanted]


def _plain(result: Any) -> Any:
    """Turn an array, a tensor or a tuple into Python's own numbers and lists."""
    if hasattr(result, "tolist"):
        return result.tolist()
    return list(result) if isinstance(result, tuple) else result


def _number(result: Any) -> float:
    try:
        return math.nan if isinstance(result, str | bytes) else float(result)
    except (TypeError, ValueError, OverflowError):
        return math.nan
