"""Small networks, and the optimiser that trains them."""

import copy
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from align.errors import UserError
from align.options.agents import Neural

Network = TypeVar("Network", bound=nn.Module)


class Frames(nn.Sequential):
    """The convolutions of Mnih et al. 2015, from four 84x84 frames of bytes."""

    size = 64 * 7 * 7

    def __init__(self) -> None:
        layers = (nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3))
        super().__init__(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Flatten(-3))

    def forward(self, frames: Tensor) -> Tensor:
        return super().forward(frames.flatten(0, -4) / 255).unflatten(0, frames.shape[:-3])


def trunk(shape: Sequence[int], widths: Sequence[int], activation: type[nn.Module]) -> nn.Sequential:
    """From observations of this shape to `widths[-1]` features."""
    layers: list[nn.Module] = [Frames()] if len(shape) == 3 else []
    for inputs, outputs in pairwise([Frames.size if layers else shape[0], *widths]):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers)


def orthogonal(network: Network, gain: float = math.sqrt(2)) -> Network:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return network


class Critics(nn.Module):
    """Several Q(s, a) networks, stacked so that each layer of them all is one matrix product."""

    def __init__(self, count: int, shape: Sequence[int], actions: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = Frames() if len(shape) == 3 else nn.Identity()
        self.layers = list(pairwise([(Frames.size if len(shape) == 3 else shape[0]) + actions, *widths, 1]))
        for index, (inputs, outputs) in enumerate(self.layers):
            for name, rows in (("weight", inputs), ("bias", 1)):
                start = torch.empty(count, rows, outputs).uniform_(-1, 1) / math.sqrt(inputs)  # as nn.Linear starts
                self.register_parameter(f"{name}{index}", nn.Parameter(start))
        self.count = count

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """[critics, batch]"""
        x = torch.cat([self.encoder(observations), actions], 1).expand(self.count, -1, -1)
        for index in range(len(self.layers)):
            x = torch.baddbmm(getattr(self, f"bias{index}"), x.relu_() if index else x, getattr(self, f"weight{index}"))
        return x[..., 0]


def target_of(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(target: nn.Module, network: nn.Module, tau: float = 1.0) -> None:
    """Move a target network this share of the way to the trained one."""
    torch._foreach_lerp_(list(target.parameters()), list(network.parameters()), tau)


class Descent:
    """Adam, with clipping."""

    def __init__(self, parameters: Iterable[Tensor], options: Neural) -> None:
        self.parameters, self.options = list(parameters), options
        self.adam = torch.optim.Adam(self.parameters, fused=True)

    def minimise(self, loss: Tensor, share: float) -> float:
        """One step at this share of the full rate. Only our own parameters get gradients."""
        options, value = self.options, loss.item()
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        if not math.isfinite(value + norm.item()):
            raise UserError("The loss or its gradient is not finite. Try a lower --learning-rate.")
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()  # the fused kernel reads memory in order
        if options.max_grad_norm is not None:
            self.adam.grad_scale = (norm / options.max_grad_norm).clamp(min=1.0)  # type: ignore[attr-defined]
        self.adam.param_groups[0]["lr"] = options.learning_rate * share
        self.adam.step()
        return value

    def state_dict(self) -> dict[str, Any]:
        return self.adam.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state)
