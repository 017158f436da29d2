"""Layers that run with low-rank updates: those of peft's active adapter, and the frozen ones of earlier adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from align.lm.backends.cpu_layers import Linear, TransposedLinear
from align.lm.weights import experts
from align.lm.weights.four_bit import FourBitLinear
from align.lm.weights.updates import ALPHA, LowRankUpdate, change_by, product_plus
from align.system.torch_private import onednn_linear_add

PLAIN_LINEAR = (nn.Linear, Conv1D, Linear, TransposedLinear, FourBitLinear)


def frozen_updates(layer: nn.Module) -> list[LowRankUpdate]:
    """Return the updates that earlier adapters make to this layer."""
    return [
        LowRankUpdate(layer.get_buffer(f"earlier_down_{number}"), layer.get_buffer(f"earlier_up_{number}"), each.matrix)
        for number, each in enumerate(getattr(layer, "earlier_updates", ()))
    ]


def unrounded_frozen_updates(stock: nn.Module) -> list[tuple[nn.Module, LowRankUpdate]]:
    """Return every layer's, in fp32, each with its layer."""
    return [(layer, update) for layer in stock.modules() for update in vars(layer).get("earlier_updates", ())]


def add_frozen_update(layer: Any, update: LowRankUpdate, dtype: torch.dtype) -> None:
    earlier = getattr(layer, "earlier_updates", ())
    layer.register_buffer(f"earlier_down_{len(earlier)}", update.down.to(dtype), persistent=False)
    layer.register_buffer(f"earlier_up_{len(earlier)}", update.up.to(dtype), persistent=False)
    layer.earlier_updates = (*earlier, update._replace(down=update.down.cpu(), up=update.up.cpu()))
    layer.forward = lambda *inputs, **named: _updated(layer, frozen_updates(layer), *inputs, *named.values())


def update_of(wrapper: Any, adapter: str) -> LowRankUpdate:
    """Return the update that one of peft's layers holds for this adapter."""
    matrix = getattr(wrapper, "parameter_name", "weight")
    return LowRankUpdate(wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, matrix)


def round_once(wrapper: Any) -> None:
    """Make one of peft's layers compute its active adapter in our way. Experts have a wrapper for each stack."""
    layer = wrapper.get_base_layer()
    nested = [module for module in wrapper.modules() if hasattr(module, "base_layer")]

    def forward(*inputs: Tensor, **named: Tensor) -> Tensor:
        active = [update_of(each, name) for each in nested for name in each.active_adapters if name in each.lora_A]
        return _updated(layer, frozen_updates(layer) + active, *inputs, *named.values())

    wrapper.forward = forward


def _updated(layer: Any, updates: Sequence[LowRankUpdate], x: Tensor, *routing: Tensor) -> Tensor:
    """Run a layer with its updates. With none it takes the same path, so a new adapter equals the reference."""
    if routing:
        return experts.run_updated(layer, updates, x, *routing)
    if isinstance(layer, FourBitLinear):
        return FourBitLinear.forward(layer, x, change_by(updates, x, layer.out_features))
    weight = _inputs_by_outputs(layer, layer.weight)
    change = change_by(updates, x, weight.shape[1])
    if type(layer) not in PLAIN_LINEAR:  # it computes something of its own
        return type(layer).forward(layer, x) + change
    if getattr(layer, "prepacked", None) is not None:
        return onednn_linear_add(x, change, layer.prepacked, layer.bias)
    return product_plus(change.flatten(0, -2), x.flatten(0, -2), weight, layer.bias).view(change.shape)


def merge_update(layer: Any, update: LowRankUpdate, matrix: Tensor) -> None:
    """Add a layer's update to an fp32 copy, on the CPU, of the matrix that it belongs to."""
    update = update._replace(down=update.down.cpu().float(), up=update.up.cpu().float())
    if update.matrix == "weight":
        _inputs_by_outputs(layer, matrix).T.addmm_(update.up, update.down, alpha=ALPHA / len(update.down))
    else:
        down, up = experts.by_expert(layer, update)
        experts.inputs_by_outputs(layer, matrix).mT.baddbmm_(up, down, alpha=ALPHA / down.shape[1])


def _inputs_by_outputs(layer: Any, weight: Tensor) -> Tensor:
    return weight if isinstance(layer, Conv1D) else weight.T
