"""DQN (Mnih et al. 2015): Q-learning with a network, kept steady by a replay and a slowly changing target network.

Its options are Double (van Hasselt et al. 2016) and Dueling (Wang et al. 2016).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align import rl
from align.agents.parts.descent import Descent
from align.agents.parts.environments import Transitions
from align.agents.parts.networks import follow, target_of, trunk
from align.agents.parts.off_policy import OffPolicyAgent, epsilon
from align.options.agents import DQNOptions


class Dueling(nn.Module):
    """Q = V + A - mean A, from outputs that hold V first."""

    def forward(self, outputs: Tensor) -> Tensor:
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)


class DQN(OffPolicyAgent[DQNOptions]):
    def build(self) -> None:
        options = self.options
        self.q = trunk(self.spaces.shape, options.hidden, nn.ReLU)
        self.q.append(nn.Linear(options.hidden[-1], self.spaces.actions + options.dueling))
        if options.dueling:
            self.q.append(Dueling())
        self.target, self.descent = target_of(self.q), Descent(self.q.parameters(), options)

    def explore(self, observations: Tensor) -> Any:
        exploring = self.random.random() < epsilon(self.options, self.done / self.options.steps)
        return self.random_actions() if exploring else self.best_actions(observations).cpu().numpy()

    def after_step(self) -> None:
        if self.done % self.options.target_every == 0:
            follow(self.target, self.q)

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        following = self.target(batch.next_observations)
        # The largest of noisy estimates is too large. Double lets one network choose and the other judge.
        choices = (self.q(batch.next_observations) if self.options.double else following).argmax(1, keepdim=True)
        return rl.td_target(batch.rewards, following.gather(1, choices)[:, 0], batch.terminated, self.options.gamma)

    def update(self, batch: Transitions) -> float:
        taken = self.q(batch.observations).gather(1, batch.actions[:, None])[:, 0]
        return self.descent.minimise(F.huber_loss(taken, self.targets(batch)), self.share)

    def best_actions(self, observations: Tensor) -> Tensor:
        return self.q(observations).argmax(1)

    def values(self, observations: Tensor) -> Tensor:
        return self.q(observations).amax(1)
