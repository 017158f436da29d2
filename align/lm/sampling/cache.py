"""The key-value cache, as a layout for decoding. Its memory is allocated once a turn.

Between one change of its rows or columns and the next, every step has the same shapes and addresses. So matrix products
read the cache where it lies, and a back end can record a step and replay it.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from align.lm.backends.attention import AttentionLayer
from align.lm.budgets import micro_batches
from align.lm.layouts.attention import PADDING_POSITION, causal_mask
from align.lm.layouts.packed import Packed
from align.lm.model import Model
from align.records import Group


class KVCache:
    """Holds `sequences`, and has room for `new_tokens` more in each, up to `max_length` in all.

    Rows are aligned on the right, so that every row writes its next token to the same column.
    """

    def __init__(self, model: Model, sequences: list[list[int]], new_tokens: int, max_length: int) -> None:
        assert model.windows is not None
        self.model = model
        self.windows = model.windows
        self._sequences = sequences
        self._max_length = max_length
        self._filled = max(map(len, sequences))  # columns
        starts = torch.tensor([[self._filled - len(sequence)] for sequence in sequences], device=model.device)
        positions = torch.arange(self._filled + new_tokens, device=model.device) - starts
        self._positions = positions.masked_fill(positions < 0, PADDING_POSITION)
        self._memory: dict[int, list[Tensor]] = {}  # by layer: room for its keys, and for its values
        self._in_use: dict[int, list[Tensor]] = {}  # the start of that memory, as [rows, heads, columns, size]
        self._masks: dict[int | None, Tensor] = {}  # by window, for the current step
        self._step: Callable[[], Tensor] | None = None
        self._reshape()

    def prefill(self) -> Tensor:
        """Read the sequences, each run of equal ones once. Return each row's last hidden state."""
        model = self.model
        runs = [(sequence, len(list(copies))) for sequence, copies in groupby(self._sequences)]
        states, start = [], 0
        for groups, part in micro_batches(model, [Group(sequence) for sequence, _ in runs]):
            layout = Packed(groups, self.windows, model.backend, model.device, with_last_tokens=True)
            paths = [path for path, (_, copies) in zip(layout.paths, runs[part], strict=True) for _ in range(copies)]
            indices = self._right_aligned(paths)
            layout.on_keys = partial(self._store_packed, slice(start, start + len(paths)), indices)
            states.append(model.hidden(layout.ids, layout.positions, layout)[0, indices[:, -1]])
            start += len(paths)
        return torch.cat(states)

    def continue_from(self, earlier: "KVCache", rows: list[int], known: list[int]) -> Tensor:
        """Prefill by taking over the first `known` tokens of these rows of an earlier cache, and reading the rest."""
        starts = (earlier._positions[rows] == PADDING_POSITION).sum(1, keepdim=True)
        columns = (starts + self._positions[:, : self._filled]).clamp(max=earlier._width - 1)
        row_index = torch.tensor(rows, device=columns.device)[:, None]
        for layer in list(earlier._in_use):  # a layer at a time, so that there are never two whole caches
            del earlier._memory[layer]
            keys, values = (x.transpose(1, 2)[row_index, columns] for x in earlier._in_use.pop(layer))
            self._store(slice(None), layer, keys, values)

        ids = self._right_aligned(self._sequences)
        unread = max(len(sequence) - count for sequence, count in zip(self._sequences, known, strict=True))
        stride = max(1, self.model.micro_tokens // len(rows))
        for start in range(self._filled - unread, self._filled, stride):
            self._columns = torch.arange(start, min(start + stride, self._filled), device=ids.device)
            self._tokens = ids[:, self._columns]
            states = self._read_columns()
        self._reshape()
        return states

    def decode(self, tokens: Tensor) -> Tensor:
        """Read one new token a row, given as [rows, 1], and return its hidden state."""
        if self._filled == self._width:
            self.keep(list(range(len(tokens))))
        self._tokens.copy_(tokens)
        self._columns.fill_(self._filled)
        self._filled += 1
        if self._step is None:
            self._step = self.model.backend.decoding_step(self._read_columns)
        return self._step()

    def keep(self, rows: list[int]) -> None:
        """Forget the other rows, and take more columns into use."""
        index = torch.tensor(rows, device=self.model.device)
        self._positions = self._positions[index]
        self._reshape()
        for layer, pair in self._in_use.items():
            for side, memory in enumerate(self._memory[layer]):
                kept = pair[side].index_select(0, index)
                pair[side] = self._zeroed_view(memory, kept.shape[1], kept.shape[3])
                pair[side][:, :, : self._filled] = kept[:, :, : self._filled]

    def end_decoding(self) -> None:
        """Drop the step, which refers back to the cache and would keep its memory until a garbage collection."""
        self._step = None

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._in_use[layer.index]
        keys.index_copy_(2, self._columns, key)
        values.index_copy_(2, self._columns, value)
        if layer.window not in self._masks:
            key_positions = self._positions[:, : self._width]
            self._masks[layer.window] = causal_mask(self._query_positions, key_positions, layer.window, query.dtype)
        return self.model.backend.attend(layer, query, keys, values, self._masks[layer.window]).transpose(1, 2)

    def _read_columns(self) -> Tensor:
        """Run the model on `_tokens` at `_columns`, and return the last column's hidden states."""
        self._masks.clear()
        self._query_positions = self._positions.index_select(1, self._columns)
        position_ids = self._query_positions.clamp(max=self._max_length - 1)  # padding and stopped rows may lie beyond
        return self.model.hidden(self._tokens, position_ids, self)[:, -1]

    def _reshape(self) -> None:
        """Set how many columns are in use, and make the inputs of a decoding step for the rows that there are now."""
        rows, columns = self._positions.shape
        self._width = min(self._filled + self.model.backend.cache_columns_ahead, columns)
        self._tokens = self._positions.new_zeros(rows, 1)
        self._columns = self._positions.new_zeros(1)
        self.end_decoding()

    def _right_aligned(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor([[0] * (self._filled - len(row)) + row for row in rows], device=self.model.device)

    def _zeroed_view(self, memory: Tensor, heads: int, size: int) -> Tensor:
        rows = len(self._positions)
        return memory[: rows * heads * self._width * size].view(rows, heads, self._width, size).zero_()

    def _store_packed(self, rows: slice, indices: Tensor, layer: int, key: Tensor, value: Tensor) -> None:
        key, value = (x.index_select(0, indices.flatten()).unflatten(0, indices.shape) for x in (key, value))
        self._store(rows, layer, key, value)

    def _store(self, rows: slice, layer: int, *pair: Tensor) -> None:
        """Write a layer's keys and values, each [rows, filled columns, heads, size]."""
        if layer not in self._in_use:
            self._memory[layer] = [x.new_empty(self._positions.numel() * x[0, 0].numel()) for x in pair]
            self._in_use[layer] = [
                self._zeroed_view(memory, *x.shape[2:]) for memory, x in zip(self._memory[layer], pair, strict=True)
            ]
        for cached, x in zip(self._in_use[layer], pair, strict=True):
            cached[rows, :, : self._filled] = x.transpose(1, 2)
