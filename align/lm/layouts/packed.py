"""The packed layout: groups end to end in one row, with no padding and no token twice.

The tokens form a tree. Its root is the opening that all prompts share, such as a system message. Each prompt hangs from
the root, and each reply from its prompt. A segment attends to itself and to the segments above it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align.lm.layouts.attention import Layer
from align.lm.layouts.rectangles import Rectangles, Segment
from align.records import Group, Ids
from align.system.prefixes import shared_length

PIECE, PIECES = 192, 4  # a CPU takes a longer segment in pieces, so the early ones skip the keys that they cannot see
TILE = 32  # a CPU multiplies a whole number of these rows up to a quarter faster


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
        self._rectangles = Rectangles(self._segments, self._positions, device)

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

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))  # [tokens, heads, size]
        if self.on_keys is not None:
            self.on_keys(layer.index, key, value)
        return self._rectangles.attend(layer, query, key, value)[None]
