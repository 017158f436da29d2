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
LARGE = 2**22  # multiplications: below this, a call costs more than it saves
FEWEST_ARRANGED = 2**16  # weights, for the same reason
ARRANGED_BYTES = 2**30  # the most that is copied of a model's layers, and again of its output matrix


def arrange(weight: Tensor) -> Tensor | None:
    """A copy in the order that oneDNN reads, where that pays. It does not follow later changes to the weight."""
    if not (USABLE and weight.is_cpu and weight.numel() >= FEWEST_ARRANGED):
        return None
    if weight.dtype != torch.float32 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return None
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 64)


def _suits(x: Tensor, weight: Tensor) -> bool:
    large = x.numel() * weight.shape[0] >= LARGE
    return large and x.dtype == weight.dtype == torch.float32 and x.is_cpu and USABLE


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, where no gradient is needed. The weight may be an arranged one."""
    if weight.is_mkldnn or (_suits(x, weight) and (weight.is_contiguous() or weight.T.is_contiguous())):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, arranged: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    if arranged is None and not _suits(x, weight):
        return F.linear(x, weight, bias)
    read = weight if arranged is None else arranged
    return _Linear.apply(x, weight, bias, read) if torch.is_grad_enabled() else product(x, read, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, read: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, read, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        for_x = linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        for_weight = None
        if ctx.needs_input_grad[1]:  # laid out as the weight is, or autograd would copy it
            sides = rows.T, x.reshape(-1, weight.shape[1]).T
            for_weight = linear(*sides) if weight.is_contiguous() else linear(*sides[::-1]).T
        return for_x, for_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None
