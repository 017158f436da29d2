"""A linear layer with low-rank updates, rounded once.

peft rounds a layer's result to bf16 and then adds the adapter's. Wherever that is under half of bf16's last place, the
sum rounds back to what it was, and most of a small update is lost. Here the update joins the product's own fp32 sum.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from align.lm.backends.cpu_layers import Linear, TransposedLinear
from align.system.torch_private import onednn_linear_add

ALPHA = 32  # an update is scaled by this over the rank, so that one learning rate suits every rank
ALIGNMENT = 8  # numbers: a GPU's fast products want sizes that are a multiple of this

Factors = tuple[Tensor, Tensor]  # an update's way down to its rank, and its way up again


def frozen_updates(layer: nn.Module) -> list[Factors]:
    """Return the updates that the adapters of earlier runs make to this layer."""
    buffers = layer.named_buffers(recurse=False, remove_duplicate=False)
    factors = [factor for name, factor in buffers if name.startswith("earlier_")]
    return list(zip(factors[::2], factors[1::2], strict=True))


def add_frozen_update(layer: nn.Module, down: Tensor, up: Tensor) -> None:
    number = len(frozen_updates(layer))
    layer.register_buffer(f"earlier_down_{number}", down, persistent=False)
    layer.register_buffer(f"earlier_up_{number}", up, persistent=False)
    layer.forward = lambda x: _updated(layer, x, frozen_updates(layer))


def round_once(wrapper: Any) -> None:
    """Make one of peft's layers compute its active adapter in this way."""

    def forward(x: Tensor) -> Tensor:
        names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
        active = [(wrapper.lora_A[name].weight, wrapper.lora_B[name].weight) for name in names]
        return _updated(wrapper.base_layer, x, frozen_updates(wrapper.base_layer) + active)

    wrapper.forward = forward


def _updated(layer: Any, x: Tensor, updates: Sequence[Factors]) -> Tensor:
    """Run a layer with its updates. With none it takes the same path, so a new adapter equals the reference."""
    changes = [F.linear(F.linear(x, down) * (ALPHA / len(down)), up) for down, up in updates]
    if type(layer) not in (nn.Linear, Conv1D, Linear, TransposedLinear):  # it computes something of its own
        return sum(changes, type(layer).forward(layer, x))
    weight = layer.weight if isinstance(layer, Conv1D) else layer.weight.T
    change = sum(changes[1:], changes[0]) if changes else x.new_zeros(*x.shape[:-1], weight.shape[1])
    if getattr(layer, "prepacked", None) is not None:
        return onednn_linear_add(x, change, layer.prepacked, layer.bias)
    rows, addend = x.flatten(0, -2), change.flatten(0, -2)
    if layer.bias is None:
        return torch.addmm(addend, rows, weight).view(change.shape)
    return _BiasedProduct.apply(addend, rows, weight, layer.bias).view(change.shape)


class _BiasedProduct(torch.autograd.Function):
    """addend + rows @ weight + bias in one sum, for a frozen weight and bias.

    A product takes only one addend, so the bias becomes a row of the weight. That copy is not kept for the gradient.
    """

    @staticmethod
    def forward(ctx: Any, addend: Tensor, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        bias_rows = F.pad(bias[None], (0, 0, 0, ALIGNMENT - 1))
        return torch.addmm(addend, F.pad(rows, (0, ALIGNMENT), value=1.0), torch.cat([weight, bias_rows]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (weight,) = ctx.saved_tensors
        return gradient, gradient @ weight.T if ctx.needs_input_grad[1] else None, None, None
