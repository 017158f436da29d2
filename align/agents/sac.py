"""SAC (Haarnoja et al. 2018): maximise reward plus entropy, with the entropy's weight tuned toward a target entropy."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from align import rl
from align.agents.parts.environments import Transitions
from align.agents.parts.networks import Critics, TargetUpdate, frozen_copy, relu_network
from align.agents.parts.off_policy import OffPolicyAgent
from align.agents.parts.optimiser import Optimiser
from align.options.agents import SACOptions


class SAC(OffPolicyAgent[SACOptions]):
    def build(self) -> None:
        options, spaces = self.options, self.spaces
        self.actor = relu_network(spaces.shape, options.hidden, 2 * spaces.actions)  # means, then log stds
        self.log_temperature = nn.Parameter(torch.tensor(math.log(options.temperature)))
        self.critics = Critics(2, spaces.shape, spaces.actions, options.hidden)
        self.target_critics = frozen_copy(self.critics)
        self.update_targets = TargetUpdate([self.target_critics], [self.critics])
        self.actor_optimiser = Optimiser([*self.actor.parameters(), self.log_temperature], options)
        self.critic_optimiser = Optimiser(self.critics.parameters(), options)

    def sample(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return reparameterised actions, through which a gradient can pass, and their log-probabilities."""
        mean, log_std = self.actor(observations).chunk(2, 1)
        log_std = log_std.clamp(-20, 2)
        unsquashed = mean + log_std.exp() * torch.randn_like(mean)
        return unsquashed.tanh(), rl.squashed_log_prob(unsquashed, mean, log_std)

    def explore(self, observations: Tensor) -> Any:
        actions, _ = self.sample(observations)
        return actions.cpu().numpy()

    def update(self, batch: Transitions) -> float:
        temperature = self.log_temperature.detach().exp()
        critic_loss = self.update_critics(batch, temperature)
        self.update_actor(batch, temperature)
        self.update_targets(self.options.tau)
        return critic_loss

    def update_critics(self, batch: Transitions, temperature: Tensor) -> float:
        with torch.no_grad():
            next_actions, next_logp = self.sample(batch.next_observations)
            next_values = self.target_critics(batch.next_observations, next_actions).amin(0) - temperature * next_logp
            targets = rl.td_target(batch.rewards, next_values, batch.terminated, self.options.gamma)
        loss = self.critics.loss(batch.observations, batch.actions, targets)
        return self.critic_optimiser.minimise(loss, self.rate_factor)

    def update_actor(self, batch: Transitions, temperature: Tensor) -> None:
        """Train the actor and the temperature in one step."""
        actions, logp = self.sample(batch.observations)
        actor_loss = temperature * logp - self.critics.frozen(batch.observations, actions, count=2).amin(0)
        target_entropy = -self.spaces.actions  # -1 nat for each dimension of an action
        temperature_loss = self.log_temperature * (-logp.detach() - target_entropy)
        self.actor_optimiser.minimise((actor_loss + temperature_loss).mean(), self.rate_factor)

    def best_actions(self, observations: Tensor) -> Tensor:
        mean, _ = self.actor(observations).chunk(2, 1)
        return mean.tanh()

    def values(self, observations: Tensor) -> Tensor:
        return self.critics(observations, self.best_actions(observations)).amin(0)
