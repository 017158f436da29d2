"""What the sampler is asked for, and a request's reply as it grows."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from align.records import Ids, Reply
from align.system.seeds import generator


class Key(NamedTuple):
    """Names a reply's random numbers, so that the reply does not depend on its batch or its process."""

    seed: int
    purpose: str
    step: int
    prompt: int
    reply: int = 0  # among those to its prompt


@dataclass(frozen=True)
class Request:
    """One reply to sample. A `temperature` of 0 takes the likeliest token.

    `stop` says whether a turn's ids have ended it. The reply then ends too, unless there is a `next_turn`. That gets
    the turn's ids, and the row pauses until its future gives either the tokens after which the model writes again, or
    None for the end.
    """

    prompt: Ids
    key: Key
    max_new_tokens: int  # in each turn
    stop: Callable[[Ids], bool]
    temperature: float = 1.0
    next_turn: Callable[[Ids], Future[Ids | None]] | None = None
    max_length: int | None = None  # of the prompt with every turn. Default: room for one turn

    @property
    def length_limit(self) -> int:
        return self.max_length or len(self.prompt) + self.max_new_tokens


class Row:
    """A request's reply so far: the model's turns, and the tokens that it was given between them."""

    def __init__(self, request: Request, first_uniforms: np.ndarray) -> None:
        self.request = request
        self.ids: list[int] = []
        self.logp: list[float] = []  # 0 for the tokens that were given
        self.sampled: list[int] = []  # 1 for the model's own tokens
        self.turns = 0
        self.is_over = False
        self._was_cut_off = False
        self._first_uniforms = first_uniforms
        self._awaited: Future[Ids | None] | None = None

    @property
    def sequence(self) -> list[int]:
        return [*self.request.prompt, *self.ids]

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self.request.length_limit - len(self.request.prompt) - len(self.ids)

    @property
    def turn_limit(self) -> int:
        """How many tokens the next turn may have."""
        return min(self.request.max_new_tokens, self.room)

    def uniforms(self) -> np.ndarray:
        """Return a random number in [0, 1) for each token of the next turn."""
        if self.turns == 0:
            return self._first_uniforms
        return generator(*self.request.key, self.turns).random(self.request.max_new_tokens, dtype=np.float32)

    def end_turn(self, ids: Ids, logp: list[float], stopped: bool) -> None:
        self._append(ids, logp, sampled=True)
        self.turns += 1
        self._was_cut_off = not stopped
        if stopped and self.request.next_turn is not None:
            self._awaited = self.request.next_turn(ids)
        else:
            self.is_over = True

    def resume(self) -> bool:
        """Wait for the tokens that a paused row is to be given, and return whether the model has a turn to write."""
        if self._awaited is not None:
            given = self._awaited.result()
            self._awaited = None
            if given is None or len(given) >= self.room:
                self.is_over = True
                self._was_cut_off = given is not None
            else:
                self._append(given, [0.0] * len(given), sampled=False)
        return not self.is_over

    def reply(self) -> Reply:
        return Reply(self.ids, ended=not self._was_cut_off, trained=None if all(self.sampled) else self.sampled)

    def _append(self, ids: Ids, logp: list[float], sampled: bool) -> None:
        self.ids += ids
        self.logp += logp
        self.sampled += [int(sampled)] * len(ids)


def rows_for(requests: list[Request]) -> list[Row]:
    """Make each request's row. The replies to a prompt take their first turns' numbers from one stream, in order."""
    sizes: dict[tuple[int, str, int, int], int] = {}
    for request in requests:
        stream = request.key[:4]
        sizes[stream] = max(sizes.get(stream, 0), (request.key.reply + 1) * request.max_new_tokens)
    numbers = {stream: generator(*stream).random(size, dtype=np.float32) for stream, size in sizes.items()}
    rows = []
    for request in requests:
        start = request.key.reply * request.max_new_tokens
        rows.append(Row(request, numbers[request.key[:4]][start : start + request.max_new_tokens]))
    return rows
