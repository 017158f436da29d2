"""The matrices that LoRA adapts: those of the text model's linear layers, and of its experts."""

import re
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from align.lm.weights import experts
from align.lm.weights.low_rank import PLAIN_LINEAR
from align.stored.architecture import text_modules, tied_weights

_MAMBA_BLOCK = re.compile(r"Mamba|Mixer")
_READ_BY_MAMBA_KERNELS = ("out_proj", "dt_proj")  # their weights go straight to a kernel, which sees no adapter


class Targets(NamedTuple):
    """Whole paths, since an ending such as `q_proj` would also name another tower's layers."""

    modules: list[str]
    parameters: list[str]  # stacks of experts
    weights_per_rank: int


def find_targets(stock: Any) -> Targets:
    """The model must not have an adapter yet."""
    modules, parameters, weights_per_rank = [], [], 0
    tied = tied_weights(stock)
    for path, module in text_modules(stock).items():
        is_tied = not tied.isdisjoint(module.parameters(recurse=False))  # so a merge would reach both
        if _is_linear(module) and not (is_tied or "pooler" in path or _is_bypassed(stock, path)):
            modules.append(path)
            weights_per_rank += sum(cast(Tensor, module.weight).shape)
        for matrix in experts.matrices(module):
            parameters.append(f"{path}.{matrix}")
            count, *sizes = module.get_parameter(matrix).shape
            weights_per_rank += count * sum(sizes)
    return Targets(modules, parameters, weights_per_rank)


def _is_bypassed(stock: Any, path: str) -> bool:
    parent, _, name = path.rpartition(".")
    return name in _READ_BY_MAMBA_KERNELS and bool(_MAMBA_BLOCK.search(type(stock.get_submodule(parent)).__name__))


@torch.no_grad()
def _is_linear(module: Any) -> bool:
    """Judge a subclass by what it computes, since some routers are subclasses too."""
    if not isinstance(module, nn.Linear | Conv1D):
        return False
    if type(module) in PLAIN_LINEAR or module.weight.is_meta:
        return True
    x = module.weight[None, :2].clone()
    try:
        return torch.allclose(module(x).float(), F.linear(x, module.weight, module.bias).float(), 0.05, 0.01)
    except (AttributeError, RuntimeError, TypeError):  # it takes or returns something else
        return False
