"""TRPO (Schulman et al. 2015): the largest step along the natural gradient that keeps the KL within a bound."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributions import kl_divergence

from align import rl
from align.agents.parts.on_policy import OnPolicyAgent, Rollout
from align.agents.parts.optimiser import Optimiser
from align.agents.parts.policies import entropy
from align.options.agents import TRPOOptions
from align.records import Metrics
from align.system.torch_private import flatten

# The line search tries these fractions of the full step in turn. The last one restores the policy.
STEP_FRACTIONS = [*(0.8**backtracks for backtracks in range(10)), 0.0]


class TRPO(OnPolicyAgent[TRPOOptions]):
    def build(self) -> None:
        super().build()
        self.optimiser = Optimiser(self.network.critic.parameters(), self.options)

    def differentiated_twice(self) -> list[nn.Module]:
        return [self.network.actor]

    def learn(self) -> Metrics:
        options = self.options
        rollout = self.collect(options.horizon)
        advantages, returns = rollout.gae(options.gamma, options.lam)
        update_kl = self._update_actor(rollout, rl.whiten(advantages))
        losses = []
        for rows in self.minibatches(len(returns), options.epochs, options.minibatches):
            loss = rl.value_loss(self.network.value(rollout.observations[rows]), returns[rows]).mean()
            losses.append(self.optimiser.minimise(loss, self.rate_factor))
        return {"loss": statistics.fmean(losses), "update_kl": update_kl}

    def _update_actor(self, rollout: Rollout, advantages: Tensor) -> float:
        """Take one natural gradient step, and return the KL from the old policy to the new."""
        options = self.options
        max_kl = options.max_kl * self.rate_factor
        weights = [weight for name, weight in self.network.named_parameters() if not name.startswith("critic")]
        with torch.no_grad():
            old_policy = self.network.policy(rollout.observations)

        def surrogate_and_kl() -> tuple[Tensor, Tensor]:
            policy = self.network.policy(rollout.observations)
            ratio = (policy.log_prob(rollout.actions) - rollout.logp).exp()
            surrogate = ratio * advantages + options.entropy_coef * entropy(policy)
            return surrogate.mean(), kl_divergence(old_policy, policy).mean()

        def gradient(scalar: Tensor, create_graph: bool = False) -> Tensor:
            return flatten(torch.autograd.grad(scalar, weights, retain_graph=True, create_graph=create_graph))

        surrogate, kl = surrogate_and_kl()
        kl_gradient = gradient(kl, create_graph=True)

        def fisher_vector_product(vector: Tensor) -> Tensor:
            return gradient(kl_gradient @ vector) + options.damping * vector

        direction = conjugate_gradient(fisher_vector_product, gradient(surrogate), options.cg_steps)
        curvature = (direction @ fisher_vector_product(direction)).clamp(min=1e-20)
        full_step = direction * (2 * max_kl / curvature).sqrt()
        with torch.no_grad():
            start = flatten(weights)
            for fraction in STEP_FRACTIONS:
                _copy_into(weights, start + fraction * full_step)
                new_surrogate, kl = surrogate_and_kl()
                if new_surrogate > surrogate and kl <= max_kl:
                    break
        return float(kl)


def _copy_into(weights: Sequence[Tensor], vector: Tensor) -> None:
    pieces = vector.split([weight.numel() for weight in weights])
    for weight, piece in zip(weights, pieces, strict=True):
        weight.copy_(piece.view_as(weight))


def conjugate_gradient(multiply: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Solve Ax = target for a positive definite A, given only a function that multiplies a vector by A."""
    solution = torch.zeros_like(target)
    residual = direction = target
    for _ in range(steps):
        squared_residual = residual @ residual
        if squared_residual < 1e-10:
            break
        product = multiply(direction)
        curvature = direction @ product
        if curvature <= 0:
            break
        step_size = squared_residual / curvature
        solution = solution + step_size * direction
        residual = residual - step_size * product
        direction = residual + (residual @ residual) / squared_residual * direction
    return solution
