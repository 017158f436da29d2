"""Agents that learn from a replay buffer of what they did before."""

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

MAX_STEPS_PER_LOG = 1000  # a longer episode is split, so that metrics and checkpoints still come
MAX_SAMPLED_NUMBERS = 2**18  # in the observations that are drawn from the replay buffer at once

Options = TypeVar("Options", bound=OffPolicy)


def epsilon(options: EpsilonGreedyOptions, elapsed: float) -> float:
    """Return the chance of a random action once this fraction of the run has passed. It falls linearly from 1."""
    return max(options.epsilon, 1 - (1 - options.epsilon) * elapsed / options.explore)


class OffPolicyAgent(Agent[Options]):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.replay = Replay(self.spaces, options.replay_size)

    @abstractmethod
    def explore(self, observations: Tensor) -> Any:
        """Return the behaviour policy's actions, as an array."""

    @abstractmethod
    def update(self, batch: Transitions) -> float:
        """Learn from a batch of tensors, and return the critic's loss."""

    def after_step(self) -> None:
        """Do whatever is scheduled by the count of environment steps."""

    def random_actions(self) -> Any:
        if self.spaces.discrete:
            return self.random.integers(self.spaces.actions, size=1)
        return self.random.uniform(-1, 1, (1, self.spaces.actions)).astype(np.float32)

    def learn(self) -> Metrics:
        """Play one episode, with a round of updates every --train-every steps."""
        options = self.options
        losses: list[float] = []
        end = min(self.done + MAX_STEPS_PER_LOG, self.steps)
        while self.done < end and not self.envs.finished:
            if self.done < options.warm_up:
                actions = self.random_actions()
            else:
                with torch.no_grad():
                    actions = self.explore(self.tensor(self.envs.observations))
            self.replay.add(self.interact(actions))
            self.after_step()
            if self.done > options.warm_up and self.done % options.train_every == 0:
                losses += map(self.update, self._batches())
        return {"loss": statistics.fmean(losses) if losses else None}

    def _batches(self) -> Iterator[Transitions]:
        """Yield the batches for one round of updates. Where observations are small, several are drawn at once."""
        batch_size, updates = self.options.batch_size, self.options.updates
        batches_per_draw = max(1, MAX_SAMPLED_NUMBERS // (batch_size * math.prod(self.spaces.shape)))
        for start in range(0, updates, batches_per_draw):
            count = min(batches_per_draw, updates - start)
            drawn = self.replay.sample(batch_size * count, self.random)
            fields = map(self.tensor, vars(drawn).values())
            if count == 1:
                yield Transitions(*fields)
            else:
                for batch in zip(*(field.split(batch_size) for field in fields), strict=True):
                    yield Transitions(*batch)
