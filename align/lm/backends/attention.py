"""Attention on dense tensors, in the two forms that the back ends choose between."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Queries = Float[Tensor, "rows heads queries size"]
Keys = Float[Tensor, "rows key_heads keys size"]
Values = Float[Tensor, "rows key_heads keys value_size"]
Mask = Float[Tensor, "rows 1 queries keys"]
Attended = Float[Tensor, "rows heads queries value_size"]


@dataclass(frozen=True)
class AttentionLayer:
    """What one layer's attention does besides the plain softmax."""

    index: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    large_scores: bool = False  # they must not be rounded to bf16

    @property
    def is_plain(self) -> bool:
        """Whether torch's fused kernel can compute it."""
        return self.softcap is None and self.sinks is None


def explicit_attention(layer: AttentionLayer, query: Queries, key: Keys, value: Values, mask: Mask) -> Attended:
    """Compute softmax(qk + mask) v as two matrix products, with any cap on the scores and any sinks."""
    rows, heads, queries, size = query.shape
    key_heads, keys = key.shape[1:3]
    folded = (query * layer.scale).reshape(rows, key_heads, -1, size)  # heads that share keys are rows of one product
    scores = (folded @ key.mT).view(rows, heads, queries, keys)
    if layer.softcap is not None:
        scores = (scores.float() / layer.softcap).tanh() * layer.softcap
    scores = scores + mask
    if layer.sinks is None:
        weights = scores.softmax(-1)
    else:  # a sink is one more key, whose value is zero
        sinks = layer.sinks.float().view(1, heads, 1, 1).expand(rows, -1, queries, 1)
        weights = torch.cat([scores.float(), sinks], -1).softmax(-1)[..., :keys]
    weights = weights.to(value.dtype).reshape(rows, key_heads, -1, keys)
    return (weights @ value).view(rows, heads, queries, -1)


def fused_attention(layer: AttentionLayer, query: Queries, key: Keys, value: Values, mask: Mask) -> Attended:
    """Compute a plain layer's attention with torch's own kernel."""
    rows, heads, queries, size = query.shape
    key_heads = key.shape[1]
    if queries == 1:  # heads that share keys become the queries of one head
        folded = query.reshape(rows, key_heads, -1, size)
        return F.scaled_dot_product_attention(folded, key, value, mask, scale=layer.scale).reshape(rows, heads, 1, -1)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, enable_gqa=heads != key_heads)


@dataclass(frozen=True)
class Blocks:
    """The shapes of several dense attention problems whose tensors lie end to end.

    Such a tensor is [rows, size], with a row for each block, batch row, head and token, in that order.
    """

    masks: list[Tensor]  # one for each block
    heads: int
    key_heads: int

    def of_queries(self, joined: Tensor) -> list[Tensor]:
        """Split queries, or results, into each block's [rows, heads, queries, size]."""
        return _split(joined, [(mask.shape[0], self.heads, mask.shape[2]) for mask in self.masks])

    def of_keys(self, joined: Tensor) -> list[Tensor]:
        """Split keys, or values, into each block's [rows, key heads, keys, size]."""
        return _split(joined, [(mask.shape[0], self.key_heads, mask.shape[3]) for mask in self.masks])


def _split(joined: Tensor, shapes: list[tuple[int, int, int]]) -> list[Tensor]:
    parts = joined.split_with_sizes([rows * heads * tokens for rows, heads, tokens in shapes])
    return [part.view(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]
