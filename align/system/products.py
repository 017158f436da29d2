"""Matrix products on a CPU, through oneDNN.

torch gives those in fp32 to MKL, which on AMD's cores is half as fast. Those in bf16 it gives to oneDNN, which then
rearranges the weights at every call. For the few rows of a decoding step, that takes as long as the arithmetic.
"""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

USABLE = platform.machine().lower() in ("x86_64", "amd64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
LARGE = 2**21  # multiplications: below this, a call costs more than it saves
LARGE_RESULT = 2**14  # numbers, for the same reason
FEWEST_ARRANGED = 2**16  # weights, likewise
ARRANGED_BYTES = 2**30  # the most that is copied of a model's layers, and again of its output matrix


def arrange(weight: Tensor) -> Tensor | None:
    """A copy in the order that oneDNN reads, where that pays. It does not follow later changes to the weight."""
    if not (USABLE and weight.is_cpu and weight.numel() >= FEWEST_ARRANGED and weight.nbytes <= ARRANGED_BYTES):
        return None
    if weight.dtype != torch.float32 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return None
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 64)


def _suits(x: Tensor, weight: Tensor) -> bool:
    return x.numel() * weight.shape[0] >= LARGE and _takes(x, weight)


def _takes(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == weight.dtype == torch.float32 and x.is_cpu and USABLE


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, where no gradient is needed. The weight may be an arranged one."""
    if weight.is_mkldnn or (_suits(x, weight) and (weight.is_contiguous() or weight.T.is_contiguous())):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def rectified(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """relu(x @ weight.T + bias), where no gradient is needed. One pass over a large result, not three."""
    if x.numel() // x.shape[-1] * weight.shape[0] >= LARGE_RESULT and _takes(x, weight):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "relu", [], "")
    return product(x, weight, bias).relu_()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    if not _suits(x, weight):
        return F.linear(x, weight, bias)
    return (_Linear.apply if torch.is_grad_enabled() else product)(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        for_x = linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        for_weight = None
        if ctx.needs_input_grad[1]:  # laid out as the weight is, or autograd would copy it
            sides = rows.T, x.reshape(-1, weight.shape[1]).T
            for_weight = linear(*sides) if weight.is_contiguous() else linear(*sides[::-1]).T
        return for_x, for_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
