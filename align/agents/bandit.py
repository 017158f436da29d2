"""ε-greedy (Sutton and Barto 2018, section 2.4): mostly pull the arm that has paid best so far, and sometimes any."""

import numpy as np
import torch
from torch import Tensor

from align.agents.parts.agent import Agent
from align.errors import UserError
from align.options.agents import BanditOptions
from align.records import Metrics


class EpsilonGreedy(Agent[BanditOptions]):
    means: Tensor
    pulls: Tensor

    def build(self) -> None:
        if self.spaces.table_shape != [1]:
            raise UserError(f"A bandit has one state, and {self.options.env} has more. Try q-learning or dqn.")
        self.register_buffer("means", torch.zeros(self.spaces.actions))
        self.register_buffer("pulls", torch.zeros(self.spaces.actions))

    def learn(self) -> Metrics:
        exploring = self.random.random() < self.options.epsilon
        arm = int(self.random.integers(len(self.means)) if exploring else self.means.argmax())
        reward = float(self.interact(np.array([arm])).rewards[0])
        error = reward - self.means[arm]
        self.pulls[arm] += 1
        self.means[arm] += error / self.pulls[arm]
        return {"loss": float(error.square() / 2)}

    def best_actions(self, observations: Tensor) -> Tensor:
        return self.means.argmax().expand(len(observations))

    def values(self, observations: Tensor) -> Tensor:
        return self.means.max().expand(len(observations))
