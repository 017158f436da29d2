"""Every call into torch that is not part of its public interface. pyproject.toml bounds the versions that have them."""

import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def cpu_has_fast_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def onednn_has_bf16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_prepack(weight: Tensor) -> Tensor:
    """Copy a linear layer's weight into the order that oneDNN reads."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")


def onednn_linear_add(x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias + addend, rounded once."""
    return torch.ops.mkldnn._linear_pointwise.binary(x, addend, weight, bias, "add")


def relu_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.default(gradient, output, 0)


def tanh_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return torch.ops.aten.tanh_backward.default(gradient, output)


def softmax_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return torch._softmax_backward_data(gradient, output, -1, output.dtype)


def divide_rows(rows: Tensor, squares: Tensor, epsilon: float) -> Tensor:
    """rows / √(squares + ε). With each row as a channel, batch norm's kernel does that in one pass over bf16."""
    return torch.native_batch_norm(rows[None], None, None, torch.zeros_like(squares), squares, False, 0.0, epsilon)[0][
        0
    ]


def layer_norm_backward(
    gradient: Tensor, rows: Tensor, inverse_std: Tensor, weight: Tensor, for_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of a layer norm's input and weight, where each row's mean is taken to be zero."""
    mean, needed = torch.zeros_like(inverse_std), [True, for_weight, False]
    found = torch.ops.aten.native_layer_norm_backward(
        gradient, rows, [len(weight)], mean, inverse_std, weight, None, needed
    )
    return found[0], found[1]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors into one vector in one call, where `parameters_to_vector` makes one for each."""
    return torch._utils._flatten_dense_tensors(tensors)


def lerp_each(targets: list[Tensor], ends: list[Tensor], share: float) -> None:
    torch._foreach_lerp_(targets, ends, share)


def adam_step(weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: Tensor, rate: float) -> None:
    """One step of Adam at its usual settings, without the cost of torch's optimiser class. `step` counts from 1."""
    settings: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}
    torch._fused_adam_(
        [weights], [gradient], [mean], [square], [], [step], lr=rate, amsgrad=False, maximize=False, **settings
    )


def divide_gradients_by(optimiser: torch.optim.Optimizer, divisor: Tensor) -> None:
    """A fused optimiser divides by this as it reads the gradients, which saves a pass over them."""
    optimiser.grad_scale = divisor  # type: ignore[attr-defined]


def forget_process_groups(mesh: Any) -> None:
    """torch's caches keep a mesh for ever, and it would keep its group's threads running, which can abort the exit."""
    getattr(mesh, "_pg_registry", {}).clear()
