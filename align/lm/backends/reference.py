"""The back end in plain torch. It runs on any device, and defines what the others must compute."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align.lm.backends.attention import AttentionLayer, Blocks, explicit_attention, fused_attention
from align.system.hardware import Hardware

GIB = 2**30


class Backend:
    # The packed layout.
    attention_call_cost = 2**23  # segments share a call while that pads in fewer query-key pairs than this
    segment_pieces = 1  # the most pieces that a long segment is cut into
    row_multiple = 1  # a long row is filled to a multiple of this many tokens

    # The padded layout.
    most_padding = 2**62  # tokens in a pass, beyond which a further pass costs less

    # Sampling.
    cache_columns_ahead = 256  # attention spans this many columns of the cache before they are filled
    steps_between_reads = 1  # decoding steps, between two reads of the sampled tokens by the host

    # Training.
    softmax_numbers = 2**62  # the most logits in one softmax
    accumulation_numbers = 2**62  # the most numbers of a gradient that are added to its fp32 total at once
    sparse_embedding_gradients = False

    # The memory estimate.
    runtime_bytes = 0.6 * GIB  # Python and torch
    token_budgets: tuple[int, ...] = (1024,)  # for a pass, the best first
    working_share = 1.0  # the share of a run's memory that passes and sampling may take
    shares_host_memory = True

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    def prepare(self, stock: nn.Module) -> None:
        """Make a freshly loaded model ready to run here."""
        if not self.hardware.shard:
            stock.to(self.hardware.device)

    def prepare_packed(self, last_layer: nn.Module) -> None:
        """Make further use of a model's having taken the packed layout."""

    def will_read(self, tokens: Tensor | None) -> None:
        """Note whose hidden states are read after the next packed pass, or None for all. The rest need not be right."""

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Return the attention of [rows, heads, tokens, size] tensors."""
        attention = fused_attention if layer.is_plain else explicit_attention
        return attention(layer, query, key, value, mask)

    def attend_blocks(self, layer: AttentionLayer, blocks: Blocks, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention within each block, joined as the queries are."""
        problems = zip(blocks.of_queries(query), blocks.of_keys(key), blocks.of_keys(value), blocks.masks, strict=True)
        return torch.cat([self.attend(layer, *problem).flatten(0, 2) for problem in problems])

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return x @ weight.T + bias, where no gradient is needed. The weight may be a prepacked one."""
        return F.linear(x, weight, bias)

    def prepack(self, weight: Tensor) -> Tensor:
        """Return the weight in the form that is fastest for many small products. A copy does not follow updates."""
        return weight

    def prepacked_bytes(self, layers: float, output_matrix: float) -> float:
        """Return the most memory that sampling takes for copies of weights of so many bytes."""
        return 0

    def sampling(self, stock: nn.Module) -> AbstractContextManager[None]:
        """Set a model up for a block in which no gradient is needed and no weight changes."""
        return nullcontext()

    def decoding_step(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return the way to run a step again and again. Its tensors keep their shapes and addresses throughout."""
        return step
