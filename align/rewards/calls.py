"""Calling reward functions: the plain ones in turn, and then the `async` ones together."""

import asyncio
import inspect
import statistics
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from align.records import Response, by_prompt
from align.rewards import event_loop
from align.rewards.function import FunctionReward, Logged, Score, where
from align.system import processes
from align.system.functions import exit_as_error
from align.system.terminal import printing_to_stderr
from align.system.watchdog import Watchdog


class Scored(NamedTuple):
    """What one reward made of one reply."""

    score: Score
    metrics: dict[str, float]  # those that its function logged in that call


@dataclass
class _Call:
    reward: FunctionReward
    responses: Sequence[Response]
    logged: Logged = field(default_factory=dict)
    awaitable: Awaitable[Any] | None = None
    result: Any = None
    error: BaseException | None = None
    returned: bool = False

    def start(self) -> None:
        try:
            self.result = self.reward.function(self.reward.offered(self.responses, self.logged))
        except Exception as error:
            self.error = error
        if inspect.isawaitable(self.result):
            self.awaitable = self.result

    async def finish(self) -> None:
        assert self.awaitable is not None
        try:
            with exit_as_error():
                self.result = await self.awaitable
        except Exception as error:
            self.error = error
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            self.error = error  # the function's own doing
        self.returned = True

    def describe(self) -> str:
        return f"{self.reward.name}, {where(self.responses)},"


class Caller:
    def __init__(self, rewards: Sequence[FunctionReward]) -> None:
        self.rewards = rewards
        self._watchdog = Watchdog()

    def __call__(self, responses: Sequence[Response]) -> dict[FunctionReward, list[Scored]]:
        """Each process scores its share of the prompts."""
        if not self.rewards:
            return {}
        rows = processes.spread(self._score, by_prompt(responses))
        return {reward: [row[index] for row in rows] for index, reward in enumerate(self.rewards)}

    def _score(self, groups: Sequence[list[Response]]) -> list[tuple[Scored, ...]]:
        """Return, for each reply, what every reward made of it."""
        responses = [response for group in groups for response in group]
        calls = [
            _Call(reward, batch)
            for reward in self.rewards
            for batch in ([responses] if reward.batched else [[response] for response in responses])
        ]
        with printing_to_stderr, self._watchdog.on_guard():
            if failed := self._run(calls):
                failed = self._isolate_failure(failed)
                assert failed.error is not None
                raise failed.reward.failure(failed.error, failed.responses) from failed.error
        found: dict[FunctionReward, list[Scored]] = {reward: [] for reward in self.rewards}
        for call in calls:
            metrics = {name: statistics.fmean(values) for name, values in call.logged.items()}
            found[call.reward] += [Scored(score, metrics) for score in call.reward.scores(call.result, call.responses)]
        return list(zip(*found.values(), strict=True))

    def _run(self, calls: Sequence[_Call]) -> _Call | None:
        """Make the calls up to the first that fails, and return that one."""
        for call in calls:
            self._watchdog.begin(call.describe)
            call.start()
            if call.error is not None:
                _discard(calls)
                return call
        waiting = [call for call in calls if call.awaitable is not None]
        if not waiting:
            return None
        self._watchdog.begin(lambda: next((call for call in waiting if not call.returned), waiting[0]).describe())
        return event_loop.run(_await_all(waiting))

    def _isolate_failure(self, failed: _Call) -> _Call:
        """Return the call on a single reply that fails as its batch did, or else the call on the whole batch."""
        if len(failed.responses) == 1:
            return failed
        for response in failed.responses:
            alone = self._run([_Call(failed.reward, [response])])
            if alone is not None and type(alone.error) is type(failed.error):
                return alone
        return failed


async def _await_all(calls: Sequence[_Call]) -> _Call | None:
    """Await them all. The first that fails cancels the rest, and is returned."""
    tasks = [asyncio.create_task(call.finish()) for call in calls]
    try:
        for finished in asyncio.as_completed(tasks):
            await finished
            if failed := next((call for call in calls if call.error is not None), None):
                return failed
    finally:
        for task in tasks:
            task.cancel()
    return None


def _discard(calls: Sequence[_Call]) -> None:
    """Python warns of every coroutine that is neither awaited nor closed."""
    for call in calls:
        if inspect.iscoroutine(call.awaitable):
            call.awaitable.close()
