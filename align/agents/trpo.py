"""TRPO (Schulman et al. 2015): the largest step along the natural gradient that keeps the KL within a bound."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from align import rl
from align.agents.parts.descent import Descent
from align.agents.parts.on_policy import OnPolicyAgent, Rollout
from align.agents.parts.policies import entropy
from align.options.agents import TRPOOptions
from align.records import Metrics
from align.system.torch_private import flatten

BACKTRACKS, SHRINK = 10, 0.8


class TRPO(OnPolicyAgent[TRPOOptions]):
    def build(self) -> None:
        super().build()
        self.network.actor.twice = True
        self.descent = Descent(self.network.critic.parameters(), self.options)

    def learn(self) -> Metrics:
        options, losses = self.options, []
        rollout = self.collect(options.horizon)
        advantages, returns = map(rollout.flat, rollout.episodes.gae(options.gamma, options.lam))
        moved = self._improve_policy(rollout, rl.whiten(advantages))
        for rows in self.minibatches(len(returns), options.epochs, options.minibatches):
            loss = rl.value_loss(self.network.value(rollout.observations[rows]), returns[rows]).mean()
            losses.append(self.descent.minimise(loss, self.share))
        return {"loss": statistics.fmean(losses), "update_kl": moved}

    def _improve_policy(self, rollout: Rollout, advantages: Tensor) -> float:
        """Returns the KL of the step that it took."""
        options = self.options
        bound = options.max_kl * self.share
        weights = [weight for name, weight in self.network.named_parameters() if not name.startswith("critic")]
        with torch.no_grad():
            old = self.network.policy(rollout.observations)

        def gain_and_kl() -> tuple[Tensor, Tensor]:
            policy = self.network.policy(rollout.observations)
            gains = (policy.log_prob(rollout.actions) - rollout.logp).exp() * advantages
            return (gains + options.entropy_coef * entropy(policy)).mean(), kl_divergence(old, policy).mean()

        def gradient(scalar: Tensor, create_graph: bool = False) -> Tensor:
            parts = torch.autograd.grad(scalar, weights, retain_graph=True, create_graph=create_graph)
            return flatten(parts)

        gain, kl = gain_and_kl()
        slope = gradient(kl, create_graph=True)

        def fisher(vector: Tensor) -> Tensor:
            return gradient(slope @ vector) + options.damping * vector

        direction = conjugate_gradient(fisher, gradient(gain), options.cg_steps)
        step = direction * (2 * bound / (direction @ fisher(direction)).clamp(min=1e-20)).sqrt()
        with torch.no_grad():
            start = flatten(weights)
            for share in [*(SHRINK**tries for tries in range(BACKTRACKS)), 0.0]:
                for weight, values in zip(
                    weights, (start + share * step).split([w.numel() for w in weights]), strict=True
                ):
                    weight.copy_(values.view_as(weight))
                new_gain, kl = gain_and_kl()
                if new_gain > gain and kl <= bound:
                    break
        return float(kl)


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Solves Ax = target for a positive definite A, given only its product with a vector."""
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(steps):
        if (size := residual @ residual) < 1e-10 or (curvature := direction @ (image := product(direction))) <= 0:
            break
        solution, residual = solution + size / curvature * direction, residual - size / curvature * image
        direction = residual + (residual @ residual) / size * direction
    return solution
