"""A stochastic policy with its critic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from align import rl
from align.agents.parts.layers import Layers
from align.agents.parts.networks import orthogonal, trunk
from align.agents.parts.spaces import Spaces


class Softmax(Categorical):
    """torch's, in fewer calls."""

    def __init__(self, logits: Tensor) -> None:
        self._param = self.logits = logits.log_softmax(-1)
        self._batch_shape, self._event_shape, self._num_events = logits.shape[:-1], torch.Size(), logits.shape[-1]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """The winner of a race in which each action's time is exponential, at its probability as the rate."""
        return (
            self.logits.new_empty((*sample_shape, *self.logits.shape)).exponential_().div_(self.logits.exp()).argmin(-1)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)


class ActorAndCritic(nn.Module):
    """Discrete actions get a softmax. Continuous ones get a Gaussian, whose spread does not depend on the state."""

    def __init__(self, spaces: Spaces, widths: Sequence[int], shared: bool) -> None:
        super().__init__()

        def body() -> nn.Module:
            return orthogonal(trunk(spaces.shape, widths, nn.ReLU if spaces.pixels else nn.Tanh))

        self.trunk = body() if shared else Layers()
        self.actor = Layers(*[body()] * (not shared), orthogonal(nn.Linear(widths[-1], spaces.actions), 0.01))
        self.critic = Layers(*[body()] * (not shared), orthogonal(nn.Linear(widths[-1], 1), 1.0))
        self.log_std = None if spaces.discrete else nn.Parameter(torch.full((spaces.actions,), -0.5))

    def forward(self, observations: Tensor) -> tuple[Distribution, Tensor]:
        features = self.trunk.forward(observations)
        return self._distribution(features), self.critic.forward(features).squeeze(-1)

    def policy(self, observations: Tensor) -> Distribution:
        return self._distribution(self.trunk.forward(observations))

    def value(self, observations: Tensor) -> Tensor:
        return self.critic.forward(self.trunk.forward(observations)).squeeze(-1)

    def _distribution(self, features: Tensor) -> Distribution:
        if self.log_std is None:
            return Softmax(self.actor.forward(features))
        return Independent(
            Normal(self.actor(features), self.log_std.exp(), validate_args=False), 1, validate_args=False
        )


def entropy(policy: Distribution) -> Tensor:
    return rl.entropy(policy.logits) if isinstance(policy, Categorical) else policy.entropy()
