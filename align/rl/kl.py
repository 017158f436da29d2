"""Estimating the KL divergence from samples, and charging for it."""

from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Steps = Float[Tensor, "*steps"]
Tokens = Float[Tensor, "replies tokens"]


def kl_estimate(logp: Steps, other_logp: Steps, estimator: Literal["k1", "k2", "k3"] = "k1") -> Steps:
    """KL(p ‖ other) from samples of p, with d = log p - log other.

    k1 = d is unbiased but can be negative. k2 = d²/2 is biased. k3 = exp(-d) - 1 + d is unbiased and never negative.
    """
    gap = logp - other_logp
    if estimator == "k1":
        return gap
    return gap.square() / 2 if estimator == "k2" else torch.expm1(-gap) + gap


def kl_shaped_rewards(
    scores: Float[Tensor, " replies"], kl: Tokens, mask: Bool[Tensor, "replies tokens"], beta: float
) -> Tokens:
    """Each token pays β times its KL, and a reply's last token earns its score (Ziegler et al. 2019, eq. 2)."""
    last = mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))
    return (scores[:, None] * last - beta * kl).masked_fill(~mask, 0.0)


@dataclass
class KLCoefficient:
    """β. It is fixed without a target, and otherwise follows the controller of Ziegler et al. 2019, section 2.2."""

    beta: float
    target: float | None = None
    gain: float = 0.1

    def observe(self, kl: float) -> None:
        if self.target is not None:
            self.beta *= 1 + self.gain * min(max(kl / self.target - 1, -0.2), 0.2)
