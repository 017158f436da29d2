"""Attention in the packed layout. Segments of like size are gathered into a dense block, which takes one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from align.lm.backends import Backend
from align.lm.backends.attention import AttentionLayer, Blocks
from align.lm.layouts.attention import PADDING_POSITION, causal_mask

MOST_BLOCKS = 48  # each shape of block needs kernels of its own, and all must stay in the libraries' caches
KEY_MULTIPLE = 32  # a softmax is fastest over whole vectors
PADDING = -1  # in place of an index


@dataclass(frozen=True)
class Segment:
    """A run of tokens in the packed row, by their indices there."""

    own: range
    sees: list[int]  # its whole path from the root of the tree, its own tokens last

    @property
    def padded_keys(self) -> int:
        return len(self.sees) + -len(self.sees) % KEY_MULTIPLE


class SegmentAttention:
    """Gathers each block's queries, keys and values from the packed row, and scatters the results back."""

    def __init__(
        self, segments: list[Segment], positions: Sequence[int], backend: Backend, device: torch.device
    ) -> None:
        self._backend = backend
        known = np.asarray(positions)
        query_indices, key_indices, block_positions = [], [], []  # for each block, as [segments, tokens]
        for block in group_into_blocks(segments, backend.attention_call_cost):
            queries = _padded([segment.own for segment in block], max(len(segment.own) for segment in block))
            keys = _padded([segment.sees for segment in block], max(segment.padded_keys for segment in block))
            # A padding query stands at its segment's first position, so that it sees some key.
            query_positions = np.where(queries == PADDING, known[queries[:, :1]], known[queries])
            key_positions = np.where(keys == PADDING, PADDING_POSITION, known[keys])
            query_indices.append(queries)
            key_indices.append(keys)
            block_positions.append([torch.as_tensor(each, device=device) for each in (query_positions, key_positions)])

        # Layers share these. They are closures, since a cached method would keep the tensors alive in a cycle.
        @cache
        def masks(window: int | None, dtype: torch.dtype) -> list[Tensor]:
            return [causal_mask(queries, keys, window, dtype) for queries, keys in block_positions]

        @cache
        def key_rows(heads: int) -> Tensor:
            return torch.as_tensor(_rows(key_indices, heads).clip(0), device=device)

        @cache
        def query_rows(heads: int) -> tuple[_Selection, _Selection]:
            return _gather_and_scatter(_rows(query_indices, heads), len(known) * heads, device)

        self._masks, self._key_rows, self._query_rows = masks, key_rows, query_rows

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Take and return [tokens, heads, size] tensors."""
        tokens, heads, _ = query.shape
        key_heads = key.shape[1]
        gather, scatter = self._query_rows(heads)
        query = _Permute.apply(query.flatten(0, 1), gather, scatter)
        key = key.flatten(0, 1).index_select(0, self._key_rows(key_heads))
        value = value.flatten(0, 1).index_select(0, self._key_rows(key_heads))
        blocks = Blocks(self._masks(layer.window, query.dtype), heads, key_heads)
        attended = self._backend.attend_blocks(layer, blocks, query, key, value)
        return _Permute.apply(attended, scatter, gather).view(tokens, heads, -1)


def group_into_blocks(segments: list[Segment], call_cost: int) -> list[list[Segment]]:
    """From the longest down, a segment joins the last block if that pads in at most `call_cost` query-key pairs."""
    blocks: list[list[Segment]] = []
    queries = keys = 0  # of each segment in the last block, with padding
    for segment in sorted(segments, key=lambda segment: (len(segment.own), segment.padded_keys), reverse=True):
        count = len(blocks[-1]) if blocks else 0
        wider_keys = max(keys, segment.padded_keys)
        pairs_apart = count * queries * keys + len(segment.own) * segment.padded_keys
        pairs_together = (count + 1) * queries * wider_keys
        if blocks and pairs_together - pairs_apart <= call_cost:
            blocks[-1].append(segment)
            keys = wider_keys
        else:
            blocks.append([segment])
            queries, keys = len(segment.own), segment.padded_keys
    return blocks if len(blocks) <= MOST_BLOCKS else group_into_blocks(segments, 2 * call_cost)


def _padded(indices: Sequence[Sequence[int]], width: int) -> np.ndarray:
    return np.array([[*each, *[PADDING] * (width - len(each))] for each in indices])


def _rows(blocks: list[np.ndarray], heads: int) -> np.ndarray:
    """Return where each gathered row lies in a flattened [tokens, heads]. Padding is negative."""
    return np.concatenate([(indices[:, None] * heads + np.arange(heads)[:, None]).ravel() for indices in blocks])


class _Selection(NamedTuple):
    sources: Tensor  # for each row of the result, the row that it is taken from
    padding: Tensor  # the rows of the result that stand for nothing


def _gather_and_scatter(sources: np.ndarray, count: int, device: torch.device) -> tuple[_Selection, _Selection]:
    """Return the selection of these sources from `count` rows, and the selection that puts them back."""

    def selection(rows: np.ndarray) -> _Selection:
        padding = np.flatnonzero(rows < 0)
        return _Selection(torch.as_tensor(rows.clip(0), device=device), torch.as_tensor(padding, device=device))

    real = np.flatnonzero(sources >= 0)
    inverse = np.full(count, PADDING)
    inverse[sources[real]] = real
    return selection(sources), selection(inverse)


class _Permute(torch.autograd.Function):
    """Selects rows, none of them twice. So the gradient is a selection too, which is faster than a sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, selection: _Selection, inverse: _Selection) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, selection.sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse.sources).index_fill_(0, ctx.inverse.padding, 0), None, None
