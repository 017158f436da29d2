"""The optimiser of small networks."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from align.errors import UserError
from align.options.agents import NetworkOptions
from align.system.torch_private import adam_step, flatten


class Descent:
    """Adam, with clipping. The weights become views of one vector, so that a step is only a few calls."""

    def __init__(self, parameters: Iterable[Tensor], options: NetworkOptions) -> None:
        self.parameters, self.options = list(parameters), options

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        """Made on first use, when the networks are on their device."""
        weights = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(weights, self.parameters)
        moments = {name: torch.zeros_like(weights) for name in ("mean", "square")}
        return {"weights": weights, **moments, "steps": weights.new_zeros(())}

    def minimise(self, loss: Tensor, share: float) -> float:
        """One step at this share of the full rate. Only our own parameters get gradients."""
        options, value = self.options, loss.item()
        parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        gradient = flatten(parts)
        norm = math.sqrt(gradient.dot(gradient).item())
        if not math.isfinite(value + norm):
            raise UserError("The loss or its gradient is not finite. Try a lower --learning-rate.")
        if options.max_grad_norm is not None and norm > options.max_grad_norm:
            gradient = gradient * (options.max_grad_norm / norm)
        weights, mean, square, steps = self._state.values()
        adam_step(weights, gradient, mean, square, steps.add_(1), options.learning_rate * share)
        return value

    def state_dict(self) -> dict[str, Any]:
        return {name: tensor for name, tensor in self._state.items() if name != "weights"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in state.items():
            self._state[name].copy_(tensor)
