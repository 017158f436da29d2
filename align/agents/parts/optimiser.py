"""The agents' optimiser."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from align.errors import UserError
from align.options.agents import NetworkOptions
from align.system.torch_private import adam_step, flatten


class Optimiser:
    """Adam with gradient clipping. The weights become views of one vector, so that a step is only a few calls."""

    def __init__(self, parameters: Iterable[Tensor], options: NetworkOptions) -> None:
        self.parameters = list(parameters)
        self.options = options

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        """The weights and Adam's moments. They are made on first use, when the networks are on their device."""
        weights = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(weights, self.parameters)
        return {
            "weights": weights,
            "mean": torch.zeros_like(weights),
            "square": torch.zeros_like(weights),
            "steps": weights.new_zeros(()),
        }

    def minimise(self, loss: Tensor, rate_factor: float) -> float:
        """Take one step at this multiple of the learning rate, and return the loss. No other parameter is touched."""
        options = self.options
        loss_value = loss.item()
        gradient = flatten(torch.autograd.grad(loss, self.parameters, materialize_grads=True))
        norm = math.sqrt(gradient.dot(gradient).item())
        if not math.isfinite(loss_value + norm):
            raise UserError("The loss or its gradient is not finite. Try a lower --learning-rate.")
        if options.max_grad_norm is not None and norm > options.max_grad_norm:
            gradient = gradient * (options.max_grad_norm / norm)
        state = self._state
        step = state["steps"].add_(1)
        adam_step(state["weights"], gradient, state["mean"], state["square"], step, options.learning_rate * rate_factor)
        return loss_value

    def state_dict(self) -> dict[str, Any]:
        return {name: tensor for name, tensor in self._state.items() if name != "weights"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in state.items():
            self._state[name].copy_(tensor)
