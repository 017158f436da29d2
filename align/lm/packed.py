"""The packed layout: groups end to end in one row, with no padding and no token twice.

The tokens form a tree. Its root is the opening that all prompts share, such as a system message. Each prompt hangs from
the root, and each reply from its prompt. A segment attends to itself and to the segments above it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align.lm.attention import UNSEEN, Layer, attend, causal_mask
from align.prefixes import shared_length
from align.records import Group, Ids

# Segments share an attention call while that pads in fewer query-key pairs than this. On a GPU that means
# one call a layer, unless the lengths are so unequal that padding would fill its memory.
CALL_COST = {"cpu": 2**12, "cuda": 2**23}
PIECE, PIECES = 144, 4  # a CPU takes a longer segment in pieces, so the early ones skip the keys that they cannot see
TILE = 32  # a CPU multiplies a whole number of these rows up to a quarter faster


@dataclass(frozen=True)
class Segment:
    own: range  # its places in the row
    sees: list[int]  # the places of its whole path, in order: the root's first, its own last


class Packed:
    """`before` lists, reply by reply, the place that predicts each token; `last` lists each reply's final place.

    A group with no replies counts as one empty reply. Predicting needs no pass over a reply's final token, so it is
    laid out only when `whole` is set.
    """

    def __init__(
        self, groups: Sequence[Group], windows: tuple[int | None, ...], device: torch.device, whole: bool
    ) -> None:
        self.windows, self._most_pieces = windows, PIECES if device.type == "cpu" else 1
        self.on_keys: Callable[[int, Tensor, Tensor], None] | None = None
        self._ids: list[int] = []
        self._positions: list[int] = []
        self._segments: list[Segment] = []
        self.paths: list[list[int]] = []
        before = []
        prompts = [list(group.prompt) for group in groups]
        root = self._add(prompts[0][: shared_length(prompts)] if len(groups) > 1 else [], [])
        for group in groups:
            rest, replies = group.prompt[len(root) :], [reply.ids for reply in group.replies] or [[]]
            # A lone reply shares its prompt with no other, so the two are one segment.
            above, rest = (self._add(rest, root), []) if len(replies) > 1 else (root, rest)
            for reply in replies:
                path = self._add([*rest, *(reply if whole else reply[:-1])], above)
                before += path[len(group.prompt) - 1 : len(group.prompt) - 1 + len(reply)]
                self.paths.append(path)
        if device.type == "cpu" and len(self._ids) > 8 * TILE:
            filler = [0] * (-len(self._ids) % TILE)  # no segment has these, so nothing sees them
            self._ids += filler
            self._positions += filler

        def tensor(values: Any) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(device)

        self.ids, self.positions = tensor([self._ids]), tensor([self._positions])
        self.before, self.last = tensor(before), tensor([path[-1] for path in self.paths])
        self._plan_calls(tensor, CALL_COST[device.type])

    def _add(self, ids: Ids, above: list[int]) -> list[int]:
        own = range(len(self._ids), len(self._ids) + len(ids))
        path = [*above, *own]
        if ids:
            self._ids += ids
            self._positions += range(len(above), len(path))
            pieces = min(math.ceil(len(ids) / PIECE), self._most_pieces)
            for start, stop in pairwise(len(ids) * piece // pieces for piece in range(pieces + 1)):
                self._segments.append(Segment(own[start:stop], path[: len(above) + stop]))
        return path

    def _plan_calls(self, tensor: Callable[[Any], Tensor], call_cost: int) -> None:
        """Gather segments of like size into rectangles, one for each attention call."""
        query_places: list[int] = []
        key_places: list[int] = []
        back = np.zeros(len(self._ids), dtype=np.int64)
        positions: list[int] = []  # each call's queries', then its keys'
        shapes = []
        for call in _calls(self._segments, call_cost):
            queries, keys = max(len(s.own) for s in call), max(len(s.sees) for s in call)
            start = len(query_places)
            for segment in call:
                back[segment.own.start : segment.own.stop] = range(
                    len(query_places), len(query_places) + len(segment.own)
                )
                query_places += [*segment.own, *[segment.own[-1]] * (queries - len(segment.own))]
                key_places += segment.sees + [0] * (keys - len(segment.sees))
            positions += [self._positions[place] for place in query_places[start:]]
            positions += [order if order < len(s.sees) else UNSEEN for s in call for order in range(keys)]
            shapes += [(len(call), queries), (len(call), keys)]
        parts = tensor(positions).split([rows * width for rows, width in shapes])
        sides = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._rectangles = list(zip(sides[::2], sides[1::2], strict=True))
        self._query_places, self._key_places, self._back = tensor(query_places), tensor(key_places), tensor(back)
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))  # [tokens, heads, size]
        if self.on_keys is not None:
            self.on_keys(layer.index, key, value)
        if layer.window not in self._masks:
            self._masks[layer.window] = [causal_mask(q, k, layer.window, query.dtype) for q, k in self._rectangles]
        # One gather and one split for all calls: a slice for each would cost a whole row of zeros in the backward pass.
        queries = query.index_select(0, self._query_places).split([q.numel() for q, _ in self._rectangles])
        keys, values = (
            x.index_select(0, self._key_places).split([k.numel() for _, k in self._rectangles]) for x in (key, value)
        )
        mixed = []
        for *parts, mask in zip(queries, keys, values, self._masks[layer.window], strict=True):
            q, k, v = (part.unflatten(0, (len(mask), -1)).transpose(1, 2) for part in parts)
            mixed.append(attend(layer, q, k, v, mask).transpose(1, 2).flatten(0, 1))
        return torch.cat(mixed).index_select(0, self._back)[None]


def _calls(segments: list[Segment], call_cost: int) -> list[list[Segment]]:
    calls: list[list[Segment]] = []
    queries = keys = 0
    for segment in sorted(segments, key=lambda s: (len(s.own), len(s.sees)), reverse=True):
        count, wider = len(calls[-1]) if calls else 0, max(keys, len(segment.sees))
        padding = (count + 1) * queries * wider - count * queries * keys - len(segment.own) * len(segment.sees)
        if calls and padding <= call_cost:
            calls[-1].append(segment)
            keys = wider
        else:
            calls.append([segment])
            queries, keys = len(segment.own), len(segment.sees)
    return calls
