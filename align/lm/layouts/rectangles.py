"""Attention in the packed layout. Segments of like size are gathered into a rectangle, which takes one call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align.lm.layouts.attention import UNSEEN, Layer, attend, causal_mask

# Segments share a call while that pads in fewer query-key pairs than this. On a GPU that means one call a layer,
# unless the lengths are so unequal that padding would fill its memory.
CALL_COST = {"cpu": 2**13, "cuda": 2**23}
MOST_CALLS = 48  # a CPU compiles four kernels for the gradient of each, and all must stay in oneDNN's cache
KEY_TILE = 32  # a CPU's softmax is twice as fast over whole vectors


@dataclass(frozen=True)
class Segment:
    own: range  # its places in the row
    sees: list[int]  # the places of its whole path, in order: the root's first, its own last

    @property
    def keys(self) -> int:
        return len(self.sees) + -len(self.sees) % KEY_TILE


class Rectangles:
    """A gathered tensor has a row for each rectangle, segment, head and token, in that order, so calls copy nothing."""

    def __init__(self, segments: list[Segment], positions: Sequence[int], device: torch.device) -> None:
        queries, keys = [], []  # for each rectangle, the places of its segments, or -1 for padding
        for call in _calls(segments, CALL_COST[device.type]):
            queries.append(_padded([s.own for s in call], max(len(s.own) for s in call)))
            keys.append(_padded([s.sees for s in call], max(s.keys for s in call)))
        tensor, known = partial(torch.as_tensor, device=device), np.asarray(positions)
        sides = [
            (tensor(np.where(q < 0, known[q[:, :1]], known[q])), tensor(np.where(k < 0, UNSEEN, known[k])))
            for q, k in zip(queries, keys, strict=True)
        ]
        self._masks = cache(lambda window, dtype: [causal_mask(q, k, window, dtype) for q, k in sides])
        self._key_rows = cache(lambda heads: tensor(_rows(keys, heads).clip(0)))
        self._query_rows = cache(lambda heads: _moves(_rows(queries, heads), len(known) * heads, tensor))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, size]."""
        (tokens, heads, _), key_heads = query.shape, key.shape[1]
        masks, (there, back) = self._masks(layer.window, query.dtype), self._query_rows(heads)
        rows = _Moved.apply(query.flatten(0, 1), there, back)
        gathered = [rows, *(x.flatten(0, 1).index_select(0, self._key_rows(key_heads)) for x in (key, value))]
        if layer.is_plain and layer.suits_products(query, tokens, max(mask.shape[3] for mask in masks)):
            mixed = _Products.apply(masks, heads, key_heads, layer.scale, *gathered)
        else:
            parts = map(_split, gathered, [masks] * 3, (heads, key_heads, key_heads), (2, 3, 3))
            mixed = torch.cat([attend(layer, *each).flatten(0, 2) for each in zip(*parts, masks, strict=True)])
        return _Moved.apply(mixed, back, there).view(tokens, heads, -1)


def _calls(segments: list[Segment], call_cost: int) -> list[list[Segment]]:
    calls: list[list[Segment]] = []
    queries = keys = 0
    for segment in sorted(segments, key=lambda s: (len(s.own), s.keys), reverse=True):
        count, wider = len(calls[-1]) if calls else 0, max(keys, segment.keys)
        padding = (count + 1) * queries * wider - count * queries * keys - len(segment.own) * segment.keys
        if calls and padding <= call_cost:
            calls[-1].append(segment)
            keys = wider
        else:
            calls.append([segment])
            queries, keys = len(segment.own), segment.keys
    return calls if len(calls) <= MOST_CALLS else _calls(segments, 2 * call_cost)


def _padded(places: Sequence[Sequence[int]], width: int) -> np.ndarray:
    return np.array([[*each, *[-1] * (width - len(each))] for each in places])


def _rows(rectangles: list[np.ndarray], heads: int) -> np.ndarray:
    """Where each gathered row lies in [tokens, heads]. Padding is negative."""
    return np.concatenate([(places[:, None] * heads + np.arange(heads)[:, None]).ravel() for places in rectangles])


Move = tuple[Tensor, Tensor]  # where each row comes from, and the rows that come from nowhere


def _moves(sources: np.ndarray, count: int, tensor: Callable[[Any], Tensor]) -> list[Move]:
    """There, and back."""
    inverse, real = np.full(count, -1), np.flatnonzero(sources >= 0)
    inverse[sources[real]] = real
    return [(tensor(rows.clip(0)), tensor(np.flatnonzero(rows < 0))) for rows in (sources, inverse)]


class _Moved(torch.autograd.Function):
    """No row is read twice, so the gradient is moved back, which is faster than adding it up."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Move, back: Move) -> Tensor:
        ctx.back = back
        return rows.index_select(0, there[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.back[0]).index_fill_(0, ctx.back[1], 0), None, None


def _parts(gathered: Tensor, masks: list[Tensor], heads: int, axis: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each rectangle's rows, with its mask. That `axis` of the mask counts the tokens."""
    sizes = [mask.shape[0] * heads * mask.shape[axis] for mask in masks]
    return zip(gathered.split_with_sizes(sizes), masks, strict=True)


def _split(gathered: Tensor, masks: list[Tensor], heads: int, axis: int) -> list[Tensor]:
    """Each rectangle's [segments, heads, tokens, size]."""
    return [part.view(len(mask), heads, mask.shape[axis], -1) for part, mask in _parts(gathered, masks, heads, axis)]


class _Products(torch.autograd.Function):
    """softmax(qk + mask) v for every rectangle. Autograd would take longer over joining the parts than finding them."""

    @staticmethod
    def forward(ctx: Any, masks: list[Tensor], heads: int, key_heads: int, scale: float, *gathered: Tensor) -> Tensor:
        def folded(rows: Tensor, of_keys: bool = False) -> list[Tensor]:
            """Query heads that share keys become rows of one product."""
            parts = _parts(rows, masks, key_heads, 3) if of_keys else _parts(rows, masks, heads, 2)
            return [part.view(mask.shape[0] * key_heads, -1, rows.shape[1]) for part, mask in parts]

        query, key, value = gathered[0] * scale, *gathered[1:]
        mixed, weights = query.new_empty(len(query), value.shape[1]), []
        for q, k, v, out, mask in zip(
            folded(query), folded(key, True), folded(value, True), folded(mixed), masks, strict=True
        ):
            scores = torch.bmm(q, k.mT)
            scores.view(-1, heads, *mask.shape[2:]).add_(mask)
            weights.append(torch.softmax(scores, -1, out=scores))
            torch.bmm(scores, v, out=out)
        ctx.folded, ctx.scale = folded, scale
        ctx.save_for_backward(query, key, value, *weights)
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *weights = ctx.saved_tensors
        found = [torch.empty_like(x) for x in (query, key, value)]
        parts = map(ctx.folded, (gradient, query, key, value, *found), (False, False, True, True, False, True, True))
        for w, for_mixed, q, k, v, for_q, for_k, for_v in zip(weights, *parts, strict=True):
            torch.bmm(w.mT, for_mixed, out=for_v)
            for_scores = torch._softmax_backward_data(torch.bmm(for_mixed, v.mT), w, -1, w.dtype)
            torch.bmm(for_scores, k, out=for_q)
            torch.bmm(for_scores.mT, q, out=for_k)
        return None, None, None, None, found[0].mul_(ctx.scale), *found[1:]
