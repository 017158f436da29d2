"""Agents that learn from rollouts of their current policy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from align.agents.parts.agent import Agent
from align.agents.parts.environments import Transitions
from align.agents.parts.normaliser import Normaliser
from align.agents.parts.optimiser import Optimiser
from align.agents.parts.policies import ActorAndCritic, entropy
from align.options.agents import OnPolicy
from align.rl import Episodes

Options = TypeVar("Options", bound=OnPolicy)


@dataclass(frozen=True)
class Rollout:
    """`episodes` is [environments, time]. The other fields list the steps inside its mask, in order."""

    episodes: Episodes
    observations: Tensor  # as the networks saw them
    actions: Tensor
    logp: Tensor

    def flat(self, steps: Tensor) -> Tensor:
        """Return the entries of an [environments, time] tensor that are inside the mask."""
        return steps[self.episodes.mask]

    def gae(self, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
        """Return the advantages and the returns of the steps inside the mask."""
        advantages, returns = self.episodes.gae(gamma, lam)
        return self.flat(advantages), self.flat(returns)


class OnPolicyAgent(Agent[Options]):
    # Saved weights are stored under these names.
    seen: Normaliser | None  # of observations
    returns: Normaliser  # of discounted returns, by whose standard deviation the rewards are divided
    earned: Tensor  # each environment's discounted return so far

    def build(self) -> None:
        options, spaces = self.options, self.spaces
        self.network = ActorAndCritic(spaces, options.hidden, getattr(options, "shared_trunk", False))
        self.optimiser = Optimiser(self.network.parameters(), options)
        normalises_observations = options.normalise and not spaces.pixels and not spaces.table_shape
        self.seen = Normaliser(spaces.shape) if normalises_observations else None
        self.returns = Normaliser(())
        self.register_buffer("earned", torch.zeros(len(self.envs.envs)))

    def normalise(self, observations: Tensor) -> Tensor:
        return observations if self.seen is None else self.seen(observations)

    def best_actions(self, observations: Tensor) -> Tensor:
        return self.network.policy(self.normalise(observations)).mode

    def values(self, observations: Tensor) -> Tensor:
        return self.network.value(self.normalise(observations)) * self.returns.std

    @torch.no_grad()
    def collect(self, horizon: int | None) -> Rollout:
        """Return a rollout of `horizon` steps in each environment or, with None, of one whole episode in each."""
        steps, mask = self._sample_steps(horizon)
        observations = self.normalise(steps.observations)
        policy, values = self.network(observations)
        next_values = self.network.value(self.normalise(steps.next_observations))
        if self.options.normalise:
            self._update_normalisers(steps, mask)  # only now, so that the whole rollout was normalised alike
        rewards = steps.rewards / self.returns.std
        episodes = Episodes(rewards, values, next_values, steps.terminated, steps.truncated, mask)
        return Rollout(episodes, observations[mask], steps.actions[mask], policy.log_prob(steps.actions)[mask])

    def _sample_steps(self, horizon: int | None) -> tuple[Transitions, Tensor]:
        """Act by the policy. Return the transitions as [environments, time], and a mask of those that are real."""
        steps: list[Transitions] = []
        masks = []
        env_count = len(self.envs.envs)
        running = np.ones(env_count, bool)
        policy = self.network.policy
        while self.done < self.steps and len(steps) != horizon:
            steps_left = self.steps - self.done
            if steps_left < env_count:
                running = running & (running.cumsum() <= steps_left)
            with torch.inference_mode():
                actions = policy(self.normalise(self.tensor(self.envs.observations))).sample().cpu().numpy()
            step = self.interact(actions, running)
            steps.append(step)
            masks.append(running)
            if horizon is None:
                running = running & ~(step.terminated | step.truncated)
                if not running.any():
                    break
        fields = zip(*(vars(step).values() for step in steps), strict=True)
        stacked = [self.tensor(np.array(field).swapaxes(0, 1).copy()) for field in fields]
        return Transitions(*stacked), self.tensor(np.stack(masks, 1))

    def _update_normalisers(self, steps: Transitions, mask: Tensor) -> None:
        if self.seen is not None:
            self.seen.observe(steps.observations[mask])
        discounted = torch.empty_like(steps.rewards)
        for t, ended in enumerate((steps.terminated | steps.truncated).T):
            discounted[:, t] = self.earned * self.options.gamma + steps.rewards[:, t]
            self.earned = discounted[:, t].masked_fill(ended, 0.0)
        # With both signs the mean is 0, so equal rewards are divided by their size, and not by 0.
        self.returns.observe(torch.cat([discounted[mask], -discounted[mask]]))

    def policy_gradient_loss(self, policy: Distribution, actions: Tensor, advantages: Tensor) -> Tensor:
        """Return -A log π(a | s), whose gradient is the policy gradient, less the entropy bonus."""
        return -advantages * policy.log_prob(actions) - self.options.entropy_coef * entropy(policy)

    def minibatches(self, size: int, epochs: int, count: int) -> Iterator[Tensor | slice]:
        """Yield the rows of `count` shuffled minibatches in each epoch."""
        for _ in range(epochs):
            if count == 1:
                yield slice(None)
            else:
                yield from torch.randperm(size, device=self.device).tensor_split(min(count, size))
