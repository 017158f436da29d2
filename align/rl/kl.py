"""Estimating the KL divergence from samples, and charging for it."""

from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from align.rl.masks import last_steps

Steps = Float[Tensor, "*steps"]
Tokens = Float[Tensor, "replies tokens"]


def kl_estimate(logp: Steps, other_logp: Steps, estimator: Literal["k1", "k2", "k3"] = "k1") -> Steps:
    """KL(p ‖ other) from samples of p, with d = log p - log other.

    k1 = d is unbiased but can be negative. k2 = d²/2 is biased. k3 = exp(-d) - 1 + d is unbiased and never negative.
    """
    log_ratio = logp - other_logp
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    return torch.expm1(-log_ratio) + log_ratio


def kl_shaped_rewards(
    scores: Float[Tensor, " replies"], kl: Tokens, mask: Bool[Tensor, "replies tokens"], beta: float
) -> Tokens:
    """Each token pays β times its KL, and a reply's last token earns its score (Ziegler et al. 2019, eq. 2)."""
    earned = torch.where(last_steps(mask), scores[:, None], 0.0)
    return (earned - beta * kl).masked_fill(~mask, 0.0)


@dataclass
class KLCoefficient:
    """The KL penalty coefficient β. It is fixed, or steers the KL to a target (Ziegler et al. 2019, section 2.2)."""

    beta: float
    target: float | None = None
    gain: float = 0.1

    def observe(self, kl: float) -> None:
        if self.target is not None:
            error = min(max(kl / self.target - 1, -0.2), 0.2)
            self.beta *= 1 + self.gain * error
