"""Giving a model's weights memory of their own, a tensor at a time.

Transformers leaves each matrix as a view of its file, in the precision in which it is stored. Here it is converted or
quantised, and put on its device, and the file's pages are let go. So there is never a second copy of a model.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from align.lm.weights.four_bit import FourBitLinear
from align.lm.weights.trunk_with_head import saved_model
from align.system.allocator import MappedFiles
from align.system.hardware import PRECISIONS
from align.system.transformers_private import kept_in_fp32

CPU = torch.device("cpu")


def materialise(stock: Any, dtype: torch.dtype, device: torch.device, in_4bit: Iterable[str] = ()) -> None:
    """Materialise every weight. `in_4bit` holds the paths of the layers to quantise."""
    files = MappedFiles()
    for path in in_4bit:
        layer = stock.get_submodule(path)
        stock.set_submodule(path, FourBitLinear.of(layer, dtype, device))
        files.release(layer.weight)
    dtypes = _wanted_dtypes(saved_model(stock), dtype)
    in_use = {*stock.parameters(), *stock.buffers()}  # a reward model only keeps its language model's output layer
    for tensor, wanted in dtypes.items():
        _copy(tensor, wanted, device if tensor in in_use else CPU, files)


def materialise_all_but_layers(stock: Any, dtype: torch.dtype) -> None:
    """Leave the layers in their files until `materialise_layer`, for a model of which a process keeps only a part."""
    files = MappedFiles()
    dtypes = _wanted_dtypes(saved_model(stock), dtype)
    for layer in stock.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            own = {weight: dtypes.pop(weight) for weight in layer.parameters() if weight in dtypes}
            layer.in_files = _InFiles(layer, own, files)
    for tensor, wanted in dtypes.items():
        _copy(tensor, wanted, CPU, files)


def materialise_layer(layer: nn.Module) -> None:
    if (in_files := vars(layer).pop("in_files", None)) is not None:
        in_files.materialise()


def _wanted_dtypes(stock: Any, dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
    """Return the precision in which Transformers would have loaded each stored tensor."""
    tensors = {name: each for name, each in stock.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    to_convert = {name for name, each in tensors.items() if each.dtype in PRECISIONS.values() and each.dtype != dtype}
    if to_convert and dtype != torch.float32:
        to_convert -= kept_in_fp32(stock, dtype)
    return {tensor: dtype if name in to_convert else tensor.dtype for name, tensor in tensors.items()}


def _copy(tensor: Tensor, dtype: torch.dtype, device: torch.device, files: MappedFiles) -> None:
    """Always copy: a view of a file would change if that were overwritten."""
    stored = tensor.data
    tensor.data = stored.to(device, dtype, copy=True)
    files.release(stored)


@dataclass(frozen=True)
class _Place:
    module: nn.Module
    name: str
    weight: nn.Parameter


class _InFiles:
    """Lets a layer run from its files meanwhile, as the probes need, by converting its weights for each pass."""

    def __init__(self, layer: nn.Module, dtypes: Mapping[Tensor, torch.dtype], files: MappedFiles) -> None:
        self._dtypes = dtypes
        self._files = files
        self._places = [
            _Place(module, name, weight)
            for module in layer.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight in dtypes
        ]
        self._hooks = [
            layer.register_forward_pre_hook(self._convert),
            layer.register_forward_hook(self._restore, always_call=True),
        ]

    def _convert(self, *_: Any) -> None:
        for place in self._places:
            converted = place.weight.detach().to(self._dtypes[place.weight])
            setattr(place.module, place.name, nn.Parameter(converted, requires_grad=False))

    def _restore(self, *_: Any) -> None:
        for place in self._places:
            setattr(place.module, place.name, place.weight)

    def materialise(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for weight, dtype in self._dtypes.items():
            _copy(weight, dtype, CPU, self._files)
