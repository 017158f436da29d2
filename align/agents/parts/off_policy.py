"""Agents that learn from a replay of what they did before."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from align.agents.parts.agent import Agent
from align.agents.parts.environments import Transitions
from align.agents.parts.replay import Replay
from align.options.agents import EpsilonGreedyOptions, OffPolicy
from align.records import Metrics

LONGEST_STRETCH = 1000  # steps between two lines of metrics, and two chances of a checkpoint
DRAWN_AT_ONCE = 2**18  # numbers of observations

Kind = TypeVar("Kind", bound=OffPolicy)


def epsilon(options: EpsilonGreedyOptions, elapsed: float) -> float:
    """The chance of a random action once this share of the run has passed. It falls in a line from 1."""
    return max(options.epsilon, 1 - (1 - options.epsilon) * elapsed / options.explore)


class OffPolicyAgent(Agent[Kind]):
    def __init__(self, options: Kind) -> None:
        super().__init__(options)
        self.replay = Replay(self.spaces, options.replay_size)

    @abstractmethod
    def explore(self, observations: Tensor) -> Any:
        """Actions to learn from, as an array."""

    @abstractmethod
    def update(self, batch: Transitions) -> float:
        """Learn from a batch of tensors. Returns the critic's loss."""

    def after_step(self) -> None:
        """For what goes by the count of environment steps."""

    def random_actions(self) -> Any:
        count = self.spaces.actions
        return (
            self.random.integers(count, size=1)
            if self.spaces.discrete
            else self.random.uniform(-1, 1, (1, count)).astype(np.float32)
        )

    def learn(self) -> Metrics:
        """One episode."""
        options, losses, end = self.options, list[float](), min(self.done + LONGEST_STRETCH, self.steps)
        while self.done < end and not self.envs.finished:
            with torch.no_grad():
                actions = (
                    self.random_actions()
                    if self.done < options.warm_up
                    else self.explore(self.tensor(self.envs.observations))
                )
            self.replay.add(self.interact(actions))
            self.after_step()
            if self.done > options.warm_up and self.done % options.train_every == 0:
                losses += map(self.update, self._batches())
        return {"loss": statistics.fmean(losses) if losses else None}

    def _batches(self) -> Iterator[Transitions]:
        """A round's. Several are drawn at once, where observations are small."""
        size, left = self.options.batch_size, self.options.updates
        most = max(1, DRAWN_AT_ONCE // (size * math.prod(self.spaces.shape)))
        for done in range(0, left, most):
            count = min(most, left - done)
            parts = map(self.tensor, vars(self.replay.sample(size * count, self.random)).values())
            yield from map(Transitions, *([part] if count == 1 else part.split(size) for part in parts))
