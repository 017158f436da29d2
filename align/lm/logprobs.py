"""From hidden states to the log-probabilities of given tokens, a block of rows at a time.

A row of logits is as large as a small model's other activations together, so logits exist only at reply positions, and
are overwritten in place by what the backward pass needs.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from align.rl import entropy
from align.system.products import arrange, product

PRODUCT_ROWS = 512  # enough for the matrix product to run at full speed
ROW_TILE = 32  # a bf16 product is far slower on an odd vocabulary, so rows of zeros fill it to a multiple of this
MEAN_ROWS = 512  # of the output matrix: enough to find roughly where its logits sit
CACHED_LOGITS = 2**19  # few enough for a CPU's cache to hold the softmax


@dataclass
class OutputLayer:
    """logits = cap(scale · (hidden @ weight.T + bias)) / temperature. With no weight, the input is logits already."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0
    centred: bool = False

    @cached_property
    def matrix(self) -> Tensor | None:
        """Softmax ignores a shift, and bf16 is precise only near zero: GPT-2's logits sit near -100."""
        if self.weight is None:
            return None
        weight = self.weight.detach()
        spare = -len(weight) % ROW_TILE if self.bias is None and weight.dtype != torch.float32 else 0
        if not (spare or self.centred):
            return weight
        matrix = weight.new_empty(len(weight) + spare, weight.shape[1])
        shift = weight[:: max(1, len(weight) // MEAN_ROWS)].mean(0) if self.centred else 0
        torch.sub(weight, shift, out=matrix[: len(weight)])
        matrix[len(weight) :] = 0
        return matrix

    def arranged(self) -> "OutputLayer":
        """For many small products, with no gradient."""
        if self.matrix is not None and (copy := arrange(self.matrix)) is not None:
            self.matrix = copy
        return self

    def project(self, hidden: Tensor) -> Tensor:
        return hidden.clone() if self.matrix is None else product(hidden, self.matrix, self.bias)

    def finish(self, raw: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits in fp32, and their slope with respect to the raw product."""
        logits = (raw if self.weight is None else raw[..., : len(self.weight)]).float()
        if self.cap is None:
            slope = self.scale / self.temperature
            return logits if slope == 1 else logits * slope, slope
        squashed = (logits * (self.scale / self.cap)).tanh()
        return squashed * (self.cap / self.temperature), (1 - squashed.square()) * (self.scale / self.temperature)


def token_logprobs(
    layer: OutputLayer, hidden: Float[Tensor, "tokens size"], targets: Int[Tensor, " tokens"], with_entropy: bool
) -> tuple[Float[Tensor, " tokens"], Float[Tensor, " tokens"]]:
    """Each target's log-probability, and the entropy of its distribution (zero unless asked for)."""
    return _TokenLogProbs.apply(hidden, layer.weight, layer.bias, layer, targets, with_entropy, torch.is_grad_enabled())


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        layer: OutputLayer,
        targets: Tensor,
        with_entropy: bool,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        picked, entropies = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        ctx.blocks = []  # rows, and the derivatives of their two results by the raw logits
        for start in range(0, len(hidden), PRODUCT_ROWS):
            block = slice(start, start + PRODUCT_ROWS)
            raw = layer.project(hidden[block])
            by_entropy = torch.zeros_like(raw) if with_entropy and with_gradient else None
            stride = max(1, CACHED_LOGITS // raw.shape[1]) if raw.is_cpu else PRODUCT_ROWS
            for rows in (slice(row, row + stride) for row in range(0, len(raw), stride)):
                logits, slope = layer.finish(raw[rows])
                logp, ids, real = logits.log_softmax(-1), targets[block][rows, None], (rows, slice(logits.shape[1]))
                picked[block][rows] = logp.gather(1, ids)[:, 0]
                if with_entropy:
                    entropies[block][rows] = entropy(logp)
                if by_entropy is not None:
                    by_entropy[real] = -logp.exp() * (logp + entropies[block][rows, None]) * slope
                if with_gradient:  # d logp / d logits = onehot - p
                    excess = logp.exp_().scatter_add_(1, ids, logp.new_full(ids.shape, -1.0))
                    raw[real] = excess.mul_(-slope)
            if with_gradient:
                ctx.blocks.append((block, raw, by_entropy))
        ctx.save_for_backward(hidden, weight, bias, layer.matrix)
        return picked.clone(), entropies.clone()

    @staticmethod
    def backward(ctx: Any, for_logp: Tensor, for_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, matrix = ctx.saved_tensors
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] and not ctx.blocks else None
        for_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        while ctx.blocks:
            block, for_raw, by_entropy = ctx.blocks.pop()
            scale = for_logp[block, None].to(for_raw.dtype)  # cheaper on the hidden states than on the logits
            if by_entropy is not None or for_bias is not None:
                for_raw.mul_(scale)
                scale = torch.ones_like(scale)
            if by_entropy is not None:
                for_raw.addcmul_(by_entropy, for_entropy[block, None].to(for_raw.dtype))
            torch.mul(for_raw if matrix is None else product(for_raw, matrix.T), scale, out=for_hidden[block])
            if ctx.needs_input_grad[1]:
                factors = for_raw.T, hidden[block] * scale
                for_weight = torch.mm(*factors) if for_weight is None else for_weight.addmm_(*factors)
            if for_bias is not None:
                for_bias += for_raw.sum(0, dtype=torch.float32)
        return for_hidden, None if for_weight is None else for_weight[: len(weight)], for_bias, None, None, None, None
