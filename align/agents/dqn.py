"""DQN (Mnih et al. 2015): Q-learning with a network, kept steady by a replay and a slowly changing target network.

Its options are Double (van Hasselt et al. 2016) and Dueling (Wang et al. 2016).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align import rl
from align.agents.parts.environments import Transitions
from align.agents.parts.networks import TargetUpdate, frozen_copy, relu_network
from align.agents.parts.off_policy import OffPolicyAgent, epsilon
from align.agents.parts.optimiser import Optimiser
from align.options.agents import DQNOptions


class Dueling(nn.Module):
    """Computes Q = V + A - mean A, from outputs that hold the value V and then the advantages A."""

    def forward(self, outputs: Tensor) -> Tensor:
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)


class DQN(OffPolicyAgent[DQNOptions]):
    def build(self) -> None:
        options, spaces = self.options, self.spaces
        if options.dueling:
            self.q = relu_network(spaces.shape, options.hidden, 1 + spaces.actions).append(Dueling())
        else:
            self.q = relu_network(spaces.shape, options.hidden, spaces.actions)
        self.target = frozen_copy(self.q)
        self.update_target = TargetUpdate([self.target], [self.q])
        self.optimiser = Optimiser(self.q.parameters(), options)

    def explore(self, observations: Tensor) -> Any:
        exploring = self.random.random() < epsilon(self.options, self.done / self.options.steps)
        return self.random_actions() if exploring else self.best_actions(observations).cpu().numpy()

    def after_step(self) -> None:
        if self.done % self.options.target_every == 0:
            self.update_target(tau=1.0)

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        target_q = self.target(batch.next_observations)
        # The largest of noisy estimates is too large. In Double DQN one network chooses, and the other evaluates.
        choosing_q = self.q(batch.next_observations) if self.options.double else target_q
        next_values = target_q.gather(1, choosing_q.argmax(1, keepdim=True))[:, 0]
        return rl.td_target(batch.rewards, next_values, batch.terminated, self.options.gamma)

    def update(self, batch: Transitions) -> float:
        q_values = self.q(batch.observations).gather(1, batch.actions[:, None])[:, 0]
        return self.optimiser.minimise(F.huber_loss(q_values, self.targets(batch)), self.rate_factor)

    def best_actions(self, observations: Tensor) -> Tensor:
        return self.q(observations).argmax(1)

    def values(self, observations: Tensor) -> Tensor:
        return self.q(observations).amax(1)
