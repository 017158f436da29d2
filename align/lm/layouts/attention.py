"""Our attention function, which takes the place of a Transformers model's own.

The model hands it a `layout` keyword, which knows which tokens may see which.
"""

from functools import partial
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from align.lm.backends.attention import AttentionLayer

IMPLEMENTATION = "align_layout"
IMPLEMENTATION_FOR_LARGE_SCORES = "align_layout_large_scores"
PADDING_POSITION = 2**40  # later than every query, so that none sees it

Windows = tuple[int | None, ...]  # for each layer, how many tokens a query sees, or None for all


class Layout(Protocol):
    windows: Windows

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Take [batch, heads, tokens, size] tensors, and return [batch, tokens, heads, size]."""


def causal_mask(
    query_positions: Int[Tensor, "rows queries"],
    key_positions: Int[Tensor, "rows keys"],
    window: int | None,
    dtype: torch.dtype,
) -> Float[Tensor, "rows 1 queries keys"]:
    """Return what is added to the scores: 0 where a query sees a key, and -inf elsewhere."""
    queries = query_positions[:, None, :, None]
    keys = key_positions[:, None, None, :]
    hidden = keys > queries
    if window is not None:
        hidden |= keys <= queries - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Any,
    large_scores: bool = False,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    index: Any = module.layer_idx
    scale = scaling or query.shape[-1] ** -0.5
    layer = AttentionLayer(index, scale, layout.windows[index], softcap, s_aux, large_scores)
    return layout.attend(layer, query, key, value), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionInterface.register(IMPLEMENTATION_FOR_LARGE_SCORES, partial(_attention, large_scores=True))
