"""A stochastic policy with its critic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from align import rl
from align.agents.parts.networks import init_orthogonal, trunk
from align.agents.parts.spaces import Spaces


class FastCategorical(Categorical):
    """torch's categorical distribution, in fewer calls."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.log_softmax(-1)
        self._param = self.logits
        self._num_events = logits.shape[-1]
        self._batch_shape = logits.shape[:-1]
        self._event_shape = torch.Size()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draw an exponential time for each action, with its probability as the rate, and return the earliest."""
        times = self.logits.new_empty((*sample_shape, *self.logits.shape)).exponential_()
        return times.div_(self.logits.exp()).argmin(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)


class ActorAndCritic(nn.Module):
    """Discrete actions get a softmax. Continuous ones get a Gaussian, with one std for all states."""

    def __init__(self, spaces: Spaces, widths: Sequence[int], shared: bool) -> None:
        super().__init__()
        activation = nn.ReLU if spaces.pixels else nn.Tanh

        def new_trunk() -> nn.Sequential:
            return init_orthogonal(trunk(spaces.shape, widths, activation))

        def new_head(outputs: int, gain: float) -> nn.Sequential:
            own_trunk = new_trunk()  # drawn even if it goes unused, so that a seed keeps the weights that it has given
            output_layer = init_orthogonal(nn.Linear(widths[-1], outputs), gain)
            return nn.Sequential(output_layer) if shared else nn.Sequential(own_trunk, output_layer)

        self.trunk = new_trunk() if shared else nn.Sequential()
        self.actor = new_head(spaces.actions, gain=0.01)
        self.critic = new_head(1, gain=1.0)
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
            return FastCategorical(self.actor.forward(features))
        normal = Normal(self.actor(features), self.log_std.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)


def entropy(policy: Distribution) -> Tensor:
    return rl.entropy(policy.logits) if isinstance(policy, Categorical) else policy.entropy()
