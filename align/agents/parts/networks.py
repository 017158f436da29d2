"""Small networks."""

import copy
import math
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from align import rl
from align.agents.parts.layers import Layers
from align.system.torch_private import lerp_each

Network = TypeVar("Network", bound=nn.Module)


class Frames(nn.Sequential):
    """The convolutions of Mnih et al. 2015, from four 84x84 frames of bytes."""

    size = 64 * 7 * 7

    def __init__(self) -> None:
        layers = (nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3))
        super().__init__(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Flatten(-3))

    def forward(self, frames: Tensor) -> Tensor:
        return super().forward(frames.flatten(0, -4) / 255).unflatten(0, frames.shape[:-3])


def trunk(shape: Sequence[int], widths: Sequence[int], activation: type[nn.Module]) -> Layers:
    """From observations of this shape to `widths[-1]` features."""
    layers: list[nn.Module] = [Frames()] if len(shape) == 3 else []
    for inputs, outputs in pairwise([Frames.size if layers else shape[0], *widths]):
        layers += [nn.Linear(inputs, outputs), activation()]
    return Layers(*layers)


def orthogonal(network: Network, gain: float = math.sqrt(2)) -> Network:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return network


class Critics(nn.Module):
    """Several Q(s, a) networks."""

    def __init__(self, count: int, shape: Sequence[int], actions: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = Frames() if len(shape) == 3 else nn.Identity()
        inputs = ((Frames.size if len(shape) == 3 else shape[0]) + actions,)
        self.each = nn.ModuleList(trunk(inputs, widths, nn.ReLU).append(nn.Linear(widths[-1], 1)) for _ in range(count))

    def forward(self, observations: Tensor, actions: Tensor, first: int | None = None, held: bool = False) -> Tensor:
        """[critics, batch], of all or the `first` few. They are `held` where only the actor is to learn."""
        x = torch.cat([self.encoder.forward(observations), actions], 1)
        return torch.stack([critic.forward(x, held).squeeze(1) for critic in islice(self.each, first)])

    def loss(self, observations: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
        values = self(observations, actions)
        return rl.value_loss(values, targets.expand_as(values)).mean()


def target_of(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(target: nn.Module, network: nn.Module, tau: float = 1.0) -> None:
    """Move a target network this share of the way to the trained one."""
    if "followed" not in vars(target):  # finding a network's weights takes longer than moving them
        vars(target)["followed"] = list(target.parameters()), list(network.parameters())
    behind, ahead = vars(target)["followed"]
    lerp_each(behind, ahead, tau)
