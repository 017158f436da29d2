"""The packed layout: groups end to end in one row, with no padding and no token twice.

The tokens form a tree. Its root is the prefix that all prompts share, such as a system message. Each prompt hangs from
the root, and each reply from its prompt. A segment attends to itself and to the segments above it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align.lm.backends import Backend
from align.lm.backends.attention import AttentionLayer
from align.lm.layouts.attention import Windows
from align.lm.layouts.segments import Segment, SegmentAttention
from align.records import Group, Ids
from align.system.prefixes import shared_length

PIECE_TOKENS = 192  # a longer segment is cut into pieces, where the back end gains by that
FEWEST_FILLED = 256  # tokens in a row, for filling it to the back end's multiple to pay


class Packed:
    """`predictors` has, reply by reply, the index of the state that predicts each token. `last` has each reply's end.

    A group with no replies counts as one empty reply. No state of a reply's last token is needed to predict it, so that
    token is laid out only `with_last_tokens`.
    """

    def __init__(
        self, groups: Sequence[Group], windows: Windows, backend: Backend, device: torch.device, with_last_tokens: bool
    ) -> None:
        self.windows = windows
        self.paths: list[list[int]] = []  # for each reply, the indices of its prompt's tokens and its own
        self.on_keys: Callable[[int, Tensor, Tensor], None] | None = None  # gets each layer's index, keys and values
        self._most_pieces = backend.segment_pieces
        self._ids: list[int] = []
        self._positions: list[int] = []
        self._segments: list[Segment] = []

        predictors = []
        prompts = [list(group.prompt) for group in groups]
        prefix = prompts[0][: shared_length(prompts)] if len(groups) > 1 else []
        root = self._add(prefix, [])
        for group in groups:
            replies = [reply.ids for reply in group.replies] or [[]]
            above, unplaced = root, group.prompt[len(root) :]
            if len(replies) > 1:  # a lone reply is one segment with its prompt
                above, unplaced = self._add(unplaced, root), []
            first = len(group.prompt) - 1
            for reply in replies:
                path = self._add([*unplaced, *(reply if with_last_tokens else reply[:-1])], above)
                predictors += path[first : first + len(reply)]
                self.paths.append(path)
        if len(self._ids) > FEWEST_FILLED:
            filler = [0] * (-len(self._ids) % backend.row_multiple)  # no segment has these, so nothing sees them
            self._ids += filler
            self._positions += filler

        def tensor(values: Any) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(device)

        self.ids = tensor([self._ids])
        self.positions = tensor([self._positions])
        self.predictors = tensor(predictors)
        self.last = tensor([path[-1] for path in self.paths])
        self._attention = SegmentAttention(self._segments, self._positions, backend, device)

    def _add(self, ids: Ids, above: list[int]) -> list[int]:
        """Append tokens that hang from the path `above`, and return their own path."""
        own = range(len(self._ids), len(self._ids) + len(ids))
        path = [*above, *own]
        if ids:
            self._ids += ids
            self._positions += range(len(above), len(path))
            pieces = min(math.ceil(len(ids) / PIECE_TOKENS), self._most_pieces)
            for start, stop in pairwise(len(ids) * piece // pieces for piece in range(pieces + 1)):
                self._segments.append(Segment(own[start:stop], path[: len(above) + stop]))
        return path

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))  # [tokens, heads, size]
        if self.on_keys is not None:
            self.on_keys(layer.index, key, value)
        return self._attention.attend(layer, query, key, value)[None]
