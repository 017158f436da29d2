"""The layout for sampling: one new token a row, against keys and values whose memory is allocated once.

Between one change of its rows or columns and the next, every step has the same shapes and addresses. So matrix products
read the cache where it lies, and CUDA can record a step and replay it.
"""

from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from align.lm.budgets import micro_batches
from align.lm.layouts.attention import UNSEEN, Layer, attend, causal_mask
from align.lm.layouts.packed import Packed
from align.lm.model import Model
from align.records import Group, Ids

COLUMNS_AHEAD = {"cpu": 32, "cuda": 256}  # attention spans them before they are filled


class Decoding:
    """Prompts are aligned on the right, so that every row writes its next token to the same column."""

    def __init__(self, model: Model, prompts: list[Ids], new_tokens: int) -> None:
        assert model.windows is not None
        self.model, self.prompts, self.windows = model, prompts, model.windows
        self.filled = max(map(len, prompts))
        starts = torch.tensor([[self.filled - len(prompt)] for prompt in prompts], device=model.device)
        positions = torch.arange(self.filled + new_tokens, device=model.device) - starts
        self.positions = positions.masked_fill(positions < 0, UNSEEN)
        self._memory: dict[int, list[Tensor]] = {}  # by layer: room for its keys, and for its values
        self._cache: dict[int, list[Tensor]] = {}  # the part of that in use, as [rows, heads, columns, size]
        self._masks: dict[int | None, Tensor] = {}
        self._make_room()

    def _make_room(self) -> None:
        rows, columns = self.positions.shape
        self._width = min(self.filled + COLUMNS_AHEAD[self.model.device.type], columns)
        self._tokens, self._column = self.positions.new_zeros(rows, 1), self.positions.new_zeros(1)
        self._graph: torch.cuda.CUDAGraph | None = None

    def _empty_cache(self, memory: Tensor, heads: int, size: int) -> Tensor:
        rows = len(self.positions)
        return memory[: rows * heads * self._width * size].view(rows, heads, self._width, size).zero_()

    def read_prompts(self) -> Tensor:
        """Fill the cache, reading each run of equal prompts once. Returns each row's last hidden state."""
        runs = [(prompt, len(list(copies))) for prompt, copies in groupby(self.prompts)]
        states, start = [], 0
        for groups, part in micro_batches(self.model, [Group(prompt) for prompt, _ in runs]):
            layout = Packed(groups, self.windows, self.model.device, whole=True)
            paths = [path for path, (_, copies) in zip(layout.paths, runs[part], strict=True) for _ in range(copies)]
            places = torch.tensor([[0] * (self.filled - len(path)) + path for path in paths], device=self.model.device)
            layout.on_keys = partial(self._store, slice(start, start + len(paths)), places)
            states.append(self.model.hidden(layout.ids, layout.positions, layout, places[:, -1])[0, places[:, -1]])
            start += len(paths)
        return torch.cat(states)

    def _store(self, rows: slice, places: Tensor, layer: int, *pair: Tensor) -> None:
        if layer not in self._cache:
            self._memory[layer] = [x.new_empty(self.positions.numel() * x[0].numel()) for x in pair]
            self._cache[layer] = [
                self._empty_cache(m, *x.shape[1:]) for m, x in zip(self._memory[layer], pair, strict=True)
            ]
        for cache, x in zip(self._cache[layer], pair, strict=True):
            cache[rows, :, : self.filled] = (
                x.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
            )

    def keep(self, rows: list[int]) -> None:
        """Forget the other rows, and make room for more columns."""
        index = torch.tensor(rows, device=self.model.device)
        self.positions = self.positions[index]
        self._make_room()
        for layer, pair in self._cache.items():
            for side, memory in enumerate(self._memory[layer]):
                kept = pair[side].index_select(0, index)
                pair[side] = self._empty_cache(memory, kept.shape[1], kept.shape[3])
                pair[side][:, :, : self.filled] = kept[:, :, : self.filled]

    def read(self, tokens: Tensor) -> Tensor:
        """From one new token a row to its hidden state."""
        if self.filled == self._width:
            self.keep(list(range(len(tokens))))
        self._tokens.copy_(tokens)
        self._column.fill_(self.filled)
        self.filled += 1
        if not (tokens.is_cuda and self.model.trunk.hardware.cuda_graphs):
            return self._step()
        if self._graph is None:
            self._step()  # libraries must set themselves up before a recording. Writing a column twice does no harm
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._states = self._step()
        self._graph.replay()
        return self._states

    def _step(self) -> Tensor:
        self._masks.clear()
        self._position = self.positions.index_select(1, self._column)
        return self.model.hidden(self._tokens, self._position, self)[:, 0]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._cache[layer.index]
        keys.index_copy_(2, self._column, key)
        values.index_copy_(2, self._column, value)
        if layer.window not in self._masks:
            seen = self.positions[:, : self._width]
            self._masks[layer.window] = causal_mask(self._position, seen, layer.window, query.dtype)
        return attend(layer, query, keys, values, self._masks[layer.window]).transpose(1, 2)
