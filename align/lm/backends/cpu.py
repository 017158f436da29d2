"""The back end for CPUs. docs/performance.md has what each of its shortcuts is worth."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from align.lm.backends.attention import AttentionLayer, Blocks, explicit_attention
from align.lm.backends.cpu_attention import BlockAttention
from align.lm.backends.cpu_last_block import TokenFilter, plain_block
from align.lm.backends.cpu_layers import CPURMSNorm, Prepackable, use_onednn_layers
from align.lm.backends.layers import use_fused_layers
from align.lm.backends.reference import Backend
from align.system import products

MOST_EXPLICIT_KEYS = 1536  # beyond this, the scores of explicit attention take too much memory


class CPUBackend(Backend):
    attention_call_cost = 2**13
    segment_pieces = 4  # the early pieces skip the keys that they cannot see
    row_multiple = 32  # a whole number of these is multiplied up to a quarter faster

    most_padding = 256

    cache_columns_ahead = 32

    softmax_numbers = 2**19  # few enough to stay in the processor's cache
    accumulation_numbers = 2**18  # likewise, for the copy through which bf16 is added to fp32
    sparse_embedding_gradients = True  # or each pass would fill a matrix with zeros for the sake of a few rows

    token_budgets = (2560, 2048, 1024)
    working_share = 1 / 3  # the memory is shared with other programs, and larger passes gain little

    _last_block: TokenFilter | None = None

    def prepare(self, stock: nn.Module) -> None:
        use_onednn_layers(stock)
        use_fused_layers(stock, CPURMSNorm)
        super().prepare(stock)

    def prepare_packed(self, last_layer: nn.Module) -> None:
        if (block := plain_block(last_layer)) is not None:
            self._last_block = TokenFilter(block)

    def will_read(self, tokens: Tensor | None) -> None:
        if self._last_block is not None:
            self._last_block.tokens = None if tokens is None else tokens.unique()

    def prefers_explicit(self, layer: AttentionLayer, dtype: torch.dtype, queries: int, keys: int) -> bool:
        """Whether two products and a softmax beat the fused kernel. They do for one query, and in bf16."""
        if dtype != torch.bfloat16:
            return queries == 1 and (dtype == torch.float32 or not layer.large_scores)
        return not layer.large_scores and (queries == 1 or keys <= MOST_EXPLICIT_KEYS)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        if self.prefers_explicit(layer, query.dtype, query.shape[2], key.shape[2]):
            return explicit_attention(layer, query, key, value, mask)
        return super().attend(layer, query, key, value, mask)

    def attend_blocks(self, layer: AttentionLayer, blocks: Blocks, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys = max(mask.shape[3] for mask in blocks.masks)
        if layer.is_plain and self.prefers_explicit(layer, query.dtype, len(query) // blocks.heads, keys):
            return BlockAttention.apply(blocks, layer.scale, query, key, value)
        return super().attend_blocks(layer, blocks, query, key, value)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return products.product(x, weight, bias)

    @property
    def _prepacking_room(self) -> int:
        return products.MOST_PREPACKED_BYTES if self.hardware.may_prepack else 0

    def prepack(self, weight: Tensor) -> Tensor:
        prepacked = products.prepack(weight) if self.hardware.may_prepack else None
        return weight if prepacked is None else prepacked

    def prepacked_bytes(self, layers: float, output_matrix: float) -> float:
        return min(layers, self._prepacking_room) + (output_matrix if output_matrix <= self._prepacking_room else 0)

    @contextmanager
    def sampling(self, stock: nn.Module) -> Iterator[None]:
        layers = [layer for layer in stock.modules() if isinstance(layer, Prepackable)]
        room = self._prepacking_room
        try:
            for layer in layers:
                room -= layer.matrix().nbytes
                if room >= 0:
                    layer.prepacked = products.prepack(layer.matrix())
            yield
        finally:
            for layer in layers:
                layer.prepacked = None
