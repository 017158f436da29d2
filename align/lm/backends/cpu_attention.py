"""Explicit attention over several blocks as one node for autograd, which otherwise spends long on joining them."""

from typing import Any

import torch
from torch import Tensor

from align.lm.backends.attention import Blocks
from align.system.torch_private import softmax_backward


class BlockAttention(torch.autograd.Function):
    """Computes softmax(qk + mask) v for every block, and writes results and gradients straight to their places."""

    @staticmethod
    def forward(ctx: Any, blocks: Blocks, scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query = query * scale
        result = query.new_empty(len(query), value.shape[1])
        queries, results = _batches(blocks, query, of_keys=False), _batches(blocks, result, of_keys=False)
        keys, values = _batches(blocks, key, of_keys=True), _batches(blocks, value, of_keys=True)
        weights = []
        for block, mask in enumerate(blocks.masks):
            scores = torch.bmm(queries[block], keys[block].mT)
            scores.view(-1, blocks.heads, *mask.shape[2:]).add_(mask)
            weights.append(torch.softmax(scores, -1, out=scores))
            torch.bmm(scores, values[block], out=results[block])
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(query, key, value, *weights)
        return result

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *weights = ctx.saved_tensors
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
        queries, grad_queries, grad_results = (
            _batches(ctx.blocks, tensor, of_keys=False) for tensor in (query, grad_query, grad_result)
        )
        keys, grad_keys, values, grad_values = (
            _batches(ctx.blocks, tensor, of_keys=True) for tensor in (key, grad_key, value, grad_value)
        )
        for block, weight in enumerate(weights):
            torch.bmm(weight.mT, grad_results[block], out=grad_values[block])
            grad_scores = softmax_backward(torch.bmm(grad_results[block], values[block].mT), weight)
            torch.bmm(grad_scores, keys[block], out=grad_queries[block])
            torch.bmm(grad_scores.mT, queries[block], out=grad_keys[block])
        return None, None, grad_query.mul_(ctx.scale), grad_key, grad_value


def _batches(blocks: Blocks, joined: Tensor, of_keys: bool) -> list[Tensor]:
    """View each block as a batch of matrices, one a key head. Query heads that share keys are rows of one matrix."""
    parts = blocks.of_keys(joined) if of_keys else blocks.of_queries(joined)
    return [part.view(part.shape[0] * blocks.key_heads, -1, part.shape[3]) for part in parts]
