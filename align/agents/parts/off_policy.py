"""Agents that learn from a replay of what they did before."""

import statistics
from abc import abstractmethod
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from align.agents.parts.agent import Agent
from align.agents.parts.environments import Transitions
from align.agents.parts.replay import Replay
from align.options.agents import Exploring, OffPolicy
from align.records import Metrics

LONGEST_STRETCH = 1000  # steps between two lines of metrics, and two chances of a checkpoint

Kind = TypeVar("Kind", bound=OffPolicy)


def epsilon(options: Exploring, elapsed: float) -> float:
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
        options, losses, end = self.options, [], min(self.done + LONGEST_STRETCH, self.steps)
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
                for _ in range(options.updates):
                    batch = self.replay.sample(options.batch_size, self.random)
                    losses.append(self.update(Transitions(*map(self.tensor, vars(batch).values()))))
        return {"loss": statistics.fmean(losses) if losses else None}
