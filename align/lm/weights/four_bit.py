"""Frozen linear layers in 4 bits (QLoRA, Dettmers et al. 2023). bitsandbytes packs and unpacks their weights.

Its own layer is not used. That rounds its result before an adapter's is added, and on a CPU it rearranges its weight
for inference, after which no gradient passes through it.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from align.lm.weights.updates import product_plus
from align.stored.architecture import text_modules, tied_weights
from align.system import optional
from align.system.products import product
from align.system.transformers_private import never_quantised

BYTES_PER_WEIGHT = 0.5 + 1 / 64 + 4 / (64 * 256)  # a scale of one byte for 64 weights, and one of four for 256 of those
PACKING_BYTES = 20  # for each weight of a matrix, while a CPU packs it


class FourBitLinear(nn.Linear):
    """Its `weight` is unpacked each time that it is read, and is not among its parameters."""

    def __init__(self, packed: Tensor, quant_state: Any, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.packed = packed
        self.quant_state = quant_state
        self.out_features, self.in_features = quant_state.shape
        self.register_parameter("bias", bias)
        self.eval()

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype, device: torch.device) -> "FourBitLinear":
        """Quantise a layer to NF4 with double quantisation, or take over one that a checkpoint had in 4 bits."""
        if state := getattr(layer.weight, "quant_state", None):
            state.to(device)
            state.dtype = dtype
            return cls(layer.weight.data.to(device, copy=True), state, layer.bias)
        weight = layer.weight.data.to(device, dtype)
        matrix = weight.T.contiguous() if isinstance(layer, Conv1D) else weight
        quantise = optional.bitsandbytes().functional.quantize_4bit
        packed, state = quantise(matrix, quant_type="nf4", compress_statistics=True)
        return cls(packed, state, layer.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return optional.bitsandbytes().functional.dequantize_4bit(self.packed, self.quant_state)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """Return x @ weight.T + bias + addend, rounded once. A router may be given states in fp32."""
        rows = x.reshape(-1, self.in_features)
        addend = None if addend is None else addend.reshape(-1, self.out_features)
        return _Product.apply(rows, addend, self).view(*x.shape[:-1], self.out_features)


class _Product(torch.autograd.Function):
    """Unpacks the weight again for the gradient. To keep it would be to hold the whole model unpacked."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, addend: Tensor | None, layer: FourBitLinear) -> Tensor:
        ctx.layer = layer
        weight = layer.weight.to(rows.dtype)
        bias = None if layer.bias is None else layer.bias.to(rows.dtype)
        result = product(rows, weight, bias) if addend is None else product_plus(addend, rows, weight.T, bias)
        return result.detach()  # not a view, or autograd would forbid changing it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        needs_rows, needs_addend, _ = ctx.needs_input_grad
        grad_rows = product(gradient, ctx.layer.weight.to(gradient.dtype).T) if needs_rows else None
        return grad_rows, gradient if needs_addend else None, None


def layers_to_quantise(stock: Any) -> list[str]:
    """Return the paths of the text model's layers that Transformers would quantise, but for a pooler, which trains."""
    tied = tied_weights(stock)
    patterns = ["pooler", *never_quantised(stock)]
    return [
        path
        for path, module in text_modules(stock).items()
        if type(module) in (nn.Linear, Conv1D)
        and module.get_parameter("weight") not in tied
        and not any(re.search(pattern, path) for pattern in patterns)
    ]


def packed_layers(stock: nn.Module) -> list[str]:
    """Return the paths of the layers that a checkpoint had in 4 bits."""
    kind = optional.bitsandbytes().nn.Linear4bit
    return [path for path, module in stock.named_modules() if isinstance(module, kind)]
