"""The back end for NVIDIA GPUs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from align.lm.backends.attention import AttentionLayer
from align.lm.backends.layers import RMSNorm, use_fused_layers
from align.lm.backends.reference import GIB, Backend


class CUDABackend(Backend):
    steps_between_reads = 16  # to read the tokens is to wait for the GPU

    runtime_bytes = 1.0 * GIB  # CUDA's context and workspaces
    token_budgets = (16384, 8192, 4096, 2048, 1024, 512)
    shares_host_memory = False

    def prepare(self, stock: nn.Module) -> None:
        use_fused_layers(stock, RMSNorm)
        super().prepare(stock)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        if layer.is_plain and query.shape[2] > 1:  # the fast kernels take a mask or shared keys, but not both
            copies = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        return super().attend(layer, query, key, value, mask)

    def decoding_step(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return _Graph(step) if self.hardware.cuda_graphs else step


class _Graph:
    """A step that is recorded as a CUDA graph when it first runs, and replayed from then on."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self._step = step
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Tensor:
        if self._graph is None:
            self._step()  # libraries must set themselves up before a recording. Writing a column twice does no harm
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._result = self._step()
        self._graph.replay()
        return self._result
