"""Matrix products on a CPU, through oneDNN.

torch gives fp32 products to MKL, which on AMD's cores with AVX-512 is half as fast. It gives bf16 products to oneDNN,
which then repacks the weight at every call. For the few rows of a decoding step, that takes as long as the arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from align.system.torch_private import HAS_ONEDNN, onednn_has_bf16, onednn_linear, onednn_prepack

# Below these sizes, a call to oneDNN costs more than it saves.
FEWEST_MULTIPLICATIONS = 2**21
FEWEST_OUTPUTS = 2**14
FEWEST_PREPACKED_WEIGHTS = 2**16

MOST_PREPACKED_BYTES = 2**30  # of a model's layers, and again of its output matrix


def prepack(weight: Tensor) -> Tensor | None:
    """Return a copy in the order that oneDNN reads, or None where that does not pay. It does not follow updates."""
    if not (HAS_ONEDNN and weight.is_cpu):
        return None
    if weight.numel() < FEWEST_PREPACKED_WEIGHTS or weight.nbytes > MOST_PREPACKED_BYTES:
        return None
    if not (weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and onednn_has_bf16())):
        return None
    return onednn_prepack(weight.detach())


def _is_cpu_fp32(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == weight.dtype == torch.float32 and x.is_cpu and HAS_ONEDNN


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return x.numel() * weight.shape[0] >= FEWEST_MULTIPLICATIONS and _is_cpu_fp32(x, weight)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias, where no gradient is needed. The weight may be a prepacked one."""
    if weight.is_mkldnn or (_suits_onednn(x, weight) and (weight.is_contiguous() or weight.T.is_contiguous())):
        return onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def rectified(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return relu(x @ weight.T + bias), where no gradient is needed. A large result takes one pass, and not three."""
    if x.numel() // x.shape[-1] * weight.shape[0] >= FEWEST_OUTPUTS and _is_cpu_fp32(x, weight):
        return onednn_linear(x, weight, bias, "relu")
    return product(x, weight, bias).relu_()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias, with a gradient."""
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else product(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight, bias).detach()  # not a view, or autograd would forbid changing it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        by_output = gradient.reshape(-1, gradient.shape[-1]).T
        grad_x = linear(gradient, weight.T) if needs_x else None
        grad_weight = None
        if needs_weight:  # laid out as the weight is, or autograd would copy it
            by_input = x.reshape(-1, weight.shape[1]).T
            grad_weight = linear(by_output, by_input) if weight.is_contiguous() else linear(by_input, by_output).T
        return grad_x, grad_weight, by_output.T.sum(0) if needs_bias else None
