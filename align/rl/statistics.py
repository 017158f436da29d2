"""Statistics over the steps that count."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Steps = Float[Tensor, "*steps"]
Mask = Bool[Tensor, "*steps"]
Scalar = Float[Tensor, ""]


def masked_mean(values: Steps, mask: Mask) -> Scalar:
    return values.masked_fill(~mask, 0.0).sum() / mask.sum().clamp(min=1)


def whiten(values: Steps, mask: Mask | None = None) -> Steps:
    """Mean 0 and variance 1 inside the mask, and 0 outside it. Equal values, or a single one, become 0."""
    mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
    centred = (values - masked_mean(values, mask)).masked_fill(~mask, 0.0)
    centred = (centred - masked_mean(centred, mask)).masked_fill(~mask, 0.0)  # or rounding error would be scaled up
    return centred / (masked_mean(centred.square(), mask).sqrt() + 1e-8)


def explained_variance(values: Steps, returns: Steps) -> Scalar:
    """1 - Var(G - V) / Var(G): 1 for a perfect critic, 0 for a constant one or for constant returns."""
    spread = returns.var(correction=0)
    return torch.where(spread > 0, 1 - (returns - values).var(correction=0) / spread, 0.0)
