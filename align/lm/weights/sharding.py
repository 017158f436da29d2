"""Dividing weights among processes with torch's FSDP2.

The fp32 shards of a trained trunk are its masters. Adapters and scalar heads are small, so every process keeps them
whole, and their gradients are added up as a replica's are.
"""

import atexit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from align.lm.model import Model, Outputs, Trunk
from align.lm.weights.materialising import materialise_layer
from align.system import processes
from align.system.allocator import release_freed_memory
from align.system.shards import StoredShards, is_sharded
from align.system.torch_private import forget_process_groups


def place(models: Sequence[Model]) -> None:
    """Shard the trunks that were loaded for it. Call this once every role exists, and before any pass or optimiser."""
    heads = {weight for model in models if model.head is not None for weight in model.head.parameters()}
    for trunk in dict.fromkeys(model.trunk for model in models if model.trunk.hardware.shard):
        _shard(trunk, heads)
    for model in models:
        if model.head is not None:
            model.head.to(model.device)


def _shard(trunk: Trunk, heads: set[Any]) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    _register_outputs()
    trunk.device = trunk.hardware.device
    trunk.dtype = trunk.hardware.dtype
    trunk.sharded = True
    replicated = {weight for name, weight in trunk.named_parameters() if ".lora_" in name or weight in heads}
    for weight in replicated:
        weight.data = weight.data.to(trunk.device)
    mesh = init_device_mesh(trunk.device.type, (processes.count(),))
    atexit.register(forget_process_groups, mesh)
    precision = MixedPrecisionPolicy(trunk.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in _units(trunk):
        materialise_layer(module)
        unit = fully_shard(
            module, mesh=mesh, reshard_after_forward=True, mp_policy=precision, ignored_params=replicated
        )
        unit.set_gradient_divide_factor(1.0)  # the loss is already divided by the count over all processes
        unit.set_force_sum_reduction_for_comms(True)
    with torch.no_grad():
        trunk(lambda: None, trunk.active)  # its first pass settles which unit is the root, and where the shards lie
    release_freed_memory()


@cache
def _register_outputs() -> None:
    """Let FSDP find the tensors in a pass's result, on which it hooks the gathering of weights for the backward pass.

    In torch 2.11 it does not look inside a dataclass by itself.
    """
    torch.export.register_dataclass(Outputs)


def _units(trunk: Trunk) -> list[Any]:
    """Every tower's layers are units, so that those which text never reaches are never gathered for a pass."""
    return [*(module for module in trunk.modules() if isinstance(module, GradientCheckpointingLayer)), trunk]


@contextmanager
def gathered(trunk: Trunk) -> Iterator[None]:
    """Keep the weights gathered, for work in which processes do not keep in step."""
    units = _units(trunk) if trunk.sharded else []
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    try:
        yield
    finally:
        for unit in units:
            unit.reshard()
            unit.set_reshard_after_forward(True, recurse=False)


def local(tensor: Any) -> Tensor:
    """This process's part of a tensor, which is all of it unless it is sharded."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharded_like(part: Tensor, weight: Any) -> Tensor:
    """Return the tensor of which this is the process's part, if it is sharded as the weight is. Nothing is copied."""
    if not is_sharded(weight):
        return part
    return type(weight.data).from_local(
        part, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


def fill(target: Any, source: Tensor | StoredShards) -> None:
    """Copy a tensor into another. Either may be sharded, but if both are in memory, then in the same way."""
    if isinstance(source, StoredShards):
        source.read_into(target)
        return
    if is_sharded(target) and not is_sharded(source):
        from torch.distributed.tensor import distribute_tensor

        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    local(target).copy_(local(source))
