"""Our attention function. It takes the place of a Transformers model's own.

The model hands it a `layout` keyword, which knows which tokens may see which. A layout has `windows`, one for each
layer, and `attend`, which takes [batch, heads, tokens, size] tensors and returns [batch, tokens, heads, size].
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION, UNROUNDED = "align_layout", "align_layout_unrounded"
# On a CPU, in bf16 or for one query, two products and a softmax beat the fused kernel. But their scores take memory.
PRODUCT_KEYS = 1536
UNSEEN = 2**40  # the position of padding: later than every query


@dataclass(frozen=True)
class Layer:
    """What one layer's attention does besides the plain softmax."""

    index: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    unrounded: bool = False  # its scores are too large to be held in bf16

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None

    def suits_products(self, query: Tensor, queries: int, keys: int) -> bool:
        if query.dtype != torch.bfloat16:
            return query.is_cpu and queries == 1
        return query.is_cpu and not self.unrounded and (queries == 1 or keys <= PRODUCT_KEYS)


def causal_mask(
    query_positions: Int[Tensor, "rows queries"],
    key_positions: Int[Tensor, "rows keys"],
    window: int | None,
    dtype: torch.dtype,
) -> Float[Tensor, "rows 1 queries keys"]:
    queries, keys = query_positions[:, None, :, None], key_positions[:, None, None, :]
    hidden = keys > queries
    if window is not None:
        hidden |= keys <= queries - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def attend(
    layer: Layer,
    query: Float[Tensor, "rows heads queries size"],
    key: Float[Tensor, "rows key_heads keys size"],
    value: Float[Tensor, "rows key_heads keys value_size"],
    mask: Float[Tensor, "rows 1 queries keys"],
) -> Float[Tensor, "rows heads queries value_size"]:
    rows, heads, queries, size = query.shape
    key_heads, keys = key.shape[1:3]
    folded = (rows, key_heads, -1, size)  # query heads that share keys become rows of one product
    if layer.is_plain and not layer.suits_products(query, queries, keys):
        if queries == 1:
            mixed = F.scaled_dot_product_attention(query.reshape(folded), key, value, mask, scale=layer.scale)
            return mixed.reshape(rows, heads, 1, -1)
        if not query.is_cpu:  # CUDA's kernels take a mask or shared keys, but only the slowest takes both
            key, value = (x.repeat_interleave(heads // key_heads, 1) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, enable_gqa=query.is_cpu)
    scores = ((query * layer.scale).reshape(folded) @ key.mT).view(rows, heads, queries, keys)
    if layer.softcap is not None:
        scores = (scores.float() / layer.softcap).tanh() * layer.softcap
    scores = scores + mask
    if layer.sinks is None:
        weights = scores.softmax(-1)
    else:  # a sink is one more key, whose value is zero
        sinks = layer.sinks.float().view(1, heads, 1, 1).expand(rows, -1, queries, 1)
        weights = torch.cat([scores.float(), sinks], -1).softmax(-1)[..., :keys]
    return (weights.to(value.dtype).reshape(rows, key_heads, -1, keys) @ value).view(rows, heads, queries, -1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Any,
    unrounded: bool = False,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    index: Any = module.layer_idx
    layer = Layer(index, scaling or query.shape[-1] ** -0.5, layout.windows[index], softcap, s_aux, unrounded)
    return layout.attend(layer, query, key, value), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionInterface.register(UNROUNDED, partial(_attention, unrounded=True))
