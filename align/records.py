"""The domain's nouns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

LOGS = ("metrics.jsonl", "samples.jsonl")
CONTENTS = ("checkpoints", "model", "adapter", "tensorboard", *LOGS, "recipe.yaml", "report.html")  # and summary.json

Ids = Sequence[int]
Message = dict[str, Any]  # `role` and `content`; perhaps `tool_calls`, reasoning, or `weight` 0 for an untrained turn
Text = str | Sequence[Message]  # a bare string, or turns of a conversation
Metrics = dict[str, Any]


class Preference(NamedTuple):
    """Reply `chosen` beats reply `rejected` with this probability, and should score `margin` more."""

    chosen: int
    rejected: int
    probability: float = 1.0
    margin: float = 0.0


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt, its replies and the preferences between them, as one row of data gave them."""

    prompt: Text
    replies: tuple[Text, ...] = ()
    preferences: tuple[Preference, ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's other columns
    file: str = ""
    row: int = 0
    exact: bool = False  # a reply that continues the prompt brings its own space, if it wants one
    scores: tuple[float, ...] = ()  # for each reply, where the data scores them
    marks: tuple[bool, ...] = ()  # for each reply, whether it is good, where the data says
    spellings: tuple[str, ...] = ()  # those of the row's column names that `columns` has in a plainer form

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.row}"


@dataclass(frozen=True, slots=True)
class Reply:
    """Everything that follows a prompt, as token ids. In reinforcement learning, this is one episode.

    Between the model's turns there may be tokens from a user, a tool or an environment. The model reads those, but
    they are not its actions, and they do not end the episode.
    """

    ids: Ids
    ended: bool = True  # False when a token limit cut it off
    trained: Sequence[int] | None = None  # 1 for each token that the model itself wrote; None is all of them

    @property
    def trained_tokens(self) -> int:
        return len(self.ids) if self.trained is None else sum(self.trained)


@dataclass(frozen=True, slots=True)
class Group:
    """A prompt and the replies that share it, as token ids. The groups of a batch may differ in size."""

    prompt: Ids
    replies: tuple[Reply, ...] = ()

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and its longest reply."""
        return len(self.prompt) + max((len(reply.ids) for reply in self.replies), default=0)


@dataclass(frozen=True, slots=True)
class Response:
    """A reply as a reward sees it."""

    example: Example
    reply: Text
    tokens: Sequence[str] = ()  # the pieces that were sampled, the stop token included
    ids: Ids = ()  # and their ids


def by_prompt(responses: Sequence[Response]) -> list[list[Response]]:
    """Group the consecutive responses that answer one and the same example."""
    return [list(same) for _, same in groupby(responses, key=lambda response: id(response.example))]


def as_messages(text: Text, role: str) -> list[Message]:
    """Return the text as turns of a conversation. A bare string is one turn by `role`."""
    return [{"role": role, "content": text}] if isinstance(text, str) else list(text)


def last_said(text: Text, role: str) -> str:
    """Return the bare string, or the last thing that `role` said."""
    return next((turn["content"] for turn in reversed(as_messages(text, role)) if turn["role"] == role), "")
