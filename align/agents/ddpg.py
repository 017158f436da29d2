"""DDPG (Lillicrap et al. 2016): DQN for continuous actions, with an actor that climbs the critic in place of the max.

It explores with Gaussian noise, which Fujimoto et al. 2018 found as good as the paper's correlated noise.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from align import rl
from align.agents.parts.environments import Transitions
from align.agents.parts.networks import Critics, TargetUpdate, frozen_copy, relu_network
from align.agents.parts.off_policy import OffPolicyAgent
from align.agents.parts.optimiser import Optimiser
from align.options.agents import DDPGOptions

Options = TypeVar("Options", bound=DDPGOptions)


class DDPG(OffPolicyAgent[Options]):
    critic_count = 1

    def build(self) -> None:
        options, spaces = self.options, self.spaces
        self.actor = relu_network(spaces.shape, options.hidden, spaces.actions).append(nn.Tanh())
        self.critics = Critics(self.critic_count, spaces.shape, spaces.actions, options.hidden)
        self.target_actor = frozen_copy(self.actor)
        self.target_critics = frozen_copy(self.critics)
        self.update_targets = TargetUpdate([self.target_actor, self.target_critics], [self.actor, self.critics])
        self.actor_optimiser = Optimiser(self.actor.parameters(), options)
        self.critic_optimiser = Optimiser(self.critics.parameters(), options)

    def explore(self, observations: Tensor) -> Any:
        actions = self.actor(observations)
        noise = self.options.noise * torch.randn_like(actions)
        return (actions + noise).clamp(-1, 1).cpu().numpy()

    def update(self, batch: Transitions) -> float:
        loss = self.update_critics(batch, self.target_actor(batch.next_observations))
        self.update_actor(batch)
        return loss

    def update_critics(self, batch: Transitions, next_actions: Tensor) -> float:
        next_values = self.target_critics(batch.next_observations, next_actions).amin(0)
        targets = rl.td_target(batch.rewards, next_values, batch.terminated, self.options.gamma)
        loss = self.critics.loss(batch.observations, batch.actions, targets)
        return self.critic_optimiser.minimise(loss, self.rate_factor)

    def update_actor(self, batch: Transitions) -> None:
        self.actor_optimiser.minimise(-self.values(batch.observations).mean(), self.rate_factor)
        self.update_targets(self.options.tau)

    def best_actions(self, observations: Tensor) -> Tensor:
        return self.actor(observations)

    def values(self, observations: Tensor) -> Tensor:
        return self.critics.frozen(observations, self.actor(observations), count=1)[0]
