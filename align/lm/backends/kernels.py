"""Faster forms of some layers. Each computes the same function from the same weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from align.system.products import ARRANGED_BYTES, arrange, linear, product


class _Arranging:
    """A linear layer that may hold a second copy of its weight, in the order that is fastest to read."""

    arranged: Tensor | None = None
    bias: Any

    def matrix(self) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.matrix(), self.bias) if self.arranged is None else product(x, self.arranged, self.bias)


class Linear(_Arranging, nn.Linear):
    def matrix(self) -> Tensor:
        return self.weight


class TransposedLinear(_Arranging, Conv1D):
    def matrix(self) -> Tensor:
        return self.weight.T


@contextmanager
def arranged(backbone: nn.Module) -> Iterator[None]:
    """For work that needs no gradient, and during which no weight changes."""
    layers, room = [layer for layer in backbone.modules() if isinstance(layer, _Arranging)], ARRANGED_BYTES
    try:
        for layer in layers:
            if (room := room - layer.matrix().nbytes) >= 0:
                layer.arranged = arrange(layer.matrix())
        yield
    finally:
        for layer in layers:
            layer.arranged = None


def use_fast_layers(backbone: nn.Module, on_cpu: bool) -> None:
    for module in list(backbone.modules()):
        if on_cpu:
            module.__class__ = {nn.Linear: Linear, Conv1D: TransposedLinear}.get(type(module), type(module))
        for name, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, nn.GELU("tanh"))  # one kernel, not eight
            elif _is_plain_rms_norm(child):
                setattr(module, name, RMSNorm(child))


@torch.no_grad()
def _is_plain_rms_norm(layer: Any) -> bool:
    """By what it does: Gemma's has the same name, and scales by 1 + weight."""
    if not (type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon")):
        return False
    if [(name, weight.ndim) for name, weight in layer.named_parameters()] != [("weight", 1)]:
        return False
    x = torch.linspace(-1, 3, len(layer.weight), device=layer.weight.device)[None]
    expected = F.rms_norm(x, x.shape[1:], layer.weight.float(), layer.variance_epsilon)
    return torch.allclose(layer(x).float(), expected, rtol=1e-2, atol=1e-6)


class RMSNorm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.epsilon = stock.weight, stock.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if not x.is_cpu:
            return F.rms_norm(x, x.shape[-1:], self.weight, self.epsilon)
        rows = x.reshape(-1, x.shape[-1])
        if not torch.is_grad_enabled():
            return _normalised(rows, self.weight, self.epsilon)[0].view(x.shape)
        return _RMSNorm.apply(rows, self.weight, self.epsilon).view(x.shape)


def _normalised(rows: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """With each row as a channel, batch norm's kernel divides by an fp32 number in one pass over bf16."""
    squares = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square_().div_(rows.shape[1])
    scaled = torch.native_batch_norm(rows[None], None, None, torch.zeros_like(squares), squares, False, 0.0, epsilon)
    return scaled[0][0].mul_(weight), squares


class _RMSNorm(torch.autograd.Function):
    """The CPU has no fused RMS norm, and the stock one keeps two fp32 copies of its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, squares = _normalised(rows, weight, epsilon)
        ctx.save_for_backward(rows, weight, (squares + epsilon).rsqrt()[:, None])
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Layer norm's fused gradient at a mean of zero, less the term that comes from subtracting the mean."""
        rows, weight, scale = ctx.saved_tensors
        gradient, size, needed = gradient.contiguous(), len(weight), [True, ctx.needs_input_grad[1], False]
        for_rows, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, rows, [size], torch.zeros_like(scale), scale, weight.float(), None, needed
        )
        return for_rows.add_(((gradient @ weight)[:, None] * scale / size).to(rows.dtype)), for_weight, None
