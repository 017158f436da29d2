"""Taking a model that was loaded in fp32, to be trained whole, to the precision in which it runs.

It must then be the same as one that Transformers loads in that precision, since the reference model is such a one.
"""

import torch
from torch import Tensor

from align.lm.model import Model
from align.lm.probes.stock import refuse_if_16_bits_fail
from align.lm.weights.trunk_with_head import saved_model
from align.stored.load_errors import quietly
from align.system.shards import is_sharded
from align.system.transformers_private import kept_in_fp32


def stays_in_fp32(model: Model, dtype: torch.dtype) -> set[Tensor]:
    """Return a scalar head's weights, and those that the architecture keeps in fp32, such as a router's."""
    tensors: set[Tensor] = set(model.head.parameters()) if model.head is not None else set()
    if dtype == torch.float32 or model.adapter is not None:
        return tensors
    stock = saved_model(model.backbone)
    with quietly():
        names = kept_in_fp32(stock, dtype)
    return tensors | {tensor for name, tensor in (*stock.named_parameters(), *stock.named_buffers()) if name in names}


def lower_untrained(model: Model, dtype: torch.dtype, in_fp32: set[Tensor]) -> None:
    """Round the buffers and other towers. What is stored and would lose by that is also kept as it was."""
    trunk = model.trunk
    trunk.dtype = dtype
    if dtype == torch.float32 or model.adapter is not None:
        return
    stored = set(trunk.stock.state_dict(keep_vars=True).values())
    for tensor in (*trunk.stock.parameters(), *trunk.stock.buffers()):
        if tensor.dtype != torch.float32 or tensor in in_fp32 or is_sharded(tensor):
            continue
        rounded = tensor.data.to(dtype)
        if tensor in stored and not torch.equal(rounded.float(), tensor):
            trunk.unrounded[tensor] = tensor.data.cpu()
        tensor.data = rounded
    if model.windows is None and trunk.traits.is_causal and not trunk.sharded:
        refuse_if_16_bits_fail(model)
