"""The agents' networks, as plain torch modules.

Saved weights are named after the modules' attributes and positions, so neither may change. Where a step calls `forward`
directly, that is to skip the module's hooks, which cost as much as a small layer.
"""

import copy
import math
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from align import rl
from align.agents.parts.fused import forward_frozen
from align.system.torch_private import lerp_each

Network = TypeVar("Network", bound=nn.Module)


class NatureCNN(nn.Sequential):
    """The convolutions of Mnih et al. 2015, which read four 84x84 frames of bytes."""

    features = 64 * 7 * 7

    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(4, 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3),
            nn.ReLU(),
            nn.Flatten(-3),
        )

    def forward(self, frames: Tensor) -> Tensor:
        features = super().forward(frames.flatten(0, -4) / 255)
        return features.unflatten(0, frames.shape[:-3])


def _is_frame_stack(shape: Sequence[int]) -> bool:
    return len(shape) == 3


def _hidden_layers(inputs: int, widths: Sequence[int], activation: type[nn.Module]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width_in, width_out in pairwise([inputs, *widths]):
        layers += [nn.Linear(width_in, width_out), activation()]
    return layers


def trunk(shape: Sequence[int], widths: Sequence[int], activation: type[nn.Module]) -> nn.Sequential:
    """Return a network from observations of this shape to `widths[-1]` features."""
    if _is_frame_stack(shape):
        return nn.Sequential(NatureCNN(), *_hidden_layers(NatureCNN.features, widths, activation))
    return nn.Sequential(*_hidden_layers(shape[0], widths, activation))


def relu_network(shape: Sequence[int], widths: Sequence[int], outputs: int) -> nn.Sequential:
    """Return a trunk with ReLU activations, followed by a linear output layer."""
    return trunk(shape, widths, nn.ReLU).append(nn.Linear(widths[-1], outputs))


def init_orthogonal(network: Network, gain: float = math.sqrt(2)) -> Network:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return network


class Critics(nn.Module):
    """Several Q(s, a) networks, which share one encoder of the observations."""

    def __init__(self, count: int, shape: Sequence[int], actions: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = NatureCNN() if _is_frame_stack(shape) else nn.Identity()
        features = NatureCNN.features if _is_frame_stack(shape) else shape[0]
        self.each = nn.ModuleList(relu_network([features + actions], widths, 1) for _ in range(count))

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Return the Q-values as [critics, batch]."""
        inputs = self._inputs(observations, actions)
        return torch.stack([critic.forward(inputs).squeeze(1) for critic in self.each])

    def frozen(self, observations: Tensor, actions: Tensor, count: int) -> Tensor:
        """Return the Q-values of the first `count` critics, for a loss that trains only the actor."""
        inputs = self._inputs(observations, actions)
        return torch.stack([forward_frozen(critic, inputs).squeeze(1) for critic in islice(self.each, count)])

    def loss(self, observations: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
        values = self(observations, actions)
        return rl.value_loss(values, targets.expand_as(values)).mean()

    def _inputs(self, observations: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self.encoder.forward(observations), actions], 1)


def frozen_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


class TargetUpdate:
    """Polyak averaging. It lists the parameters once, because finding them takes longer than moving them."""

    def __init__(self, targets: Sequence[nn.Module], networks: Sequence[nn.Module]) -> None:
        self._targets: list[Tensor] = [weight for target in targets for weight in target.parameters()]
        self._trained: list[Tensor] = [weight for network in networks for weight in network.parameters()]

    @torch.no_grad()
    def __call__(self, tau: float) -> None:
        """Move the target networks this fraction of the way to the trained ones."""
        lerp_each(self._targets, self._trained, tau)
