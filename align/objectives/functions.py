"""Calling a user's loss or advantage function, and checking what it returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from align.errors import UserError, first_line, is_out_of_memory
from align.system.functions import UserFunction


def try_gradient(loss: Callable[[Tensor], Tensor], point: Tensor) -> None:
    """Refuse a loss through which torch cannot take a gradient at this point."""
    with torch.enable_grad():
        losses = loss(point.clone().requires_grad_())
        try:
            losses.sum().backward()
        except RuntimeError as error:
            raise UserError(f"--loss has no gradient that torch can find: {first_line(error)}") from error


def call_on_tensors(
    function: UserFunction, flag: str, tensors: dict[str, Tensor], numbers: dict[str, float], unit: str = "token"
) -> Tensor:
    """Call the function with the arguments that it asks for. Its result must have the first tensor's shape."""
    offered: dict[str, Any] = {**tensors, **numbers}
    function.check(offered, flag)
    shape = list(next(iter(tensors.values())).shape)
    try:
        result = function(offered)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{flag}: {function.name} raised {type(error).__name__}: {error}") from error
    if not isinstance(result, Tensor) or list(result.shape) != shape:
        found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UserError(f"{flag}: {function.name} must return one value a {unit}, shaped {shape}, and not {found}.")
    return result
