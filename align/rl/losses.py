"""Losses and their terms, one value for each step or pair."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Steps = Float[Tensor, "*steps"]
Actions = Float[Tensor, "*steps actions"]
Pairs = Float[Tensor, "*pairs"]


def clipped_surrogate(log_ratio: Steps, advantages: Steps, clip: float = 0.2) -> Steps:
    """PPO's policy loss, -min(rA, clip(r, 1 - ε, 1 + ε)A) (Schulman et al. 2017, eq. 7).

    For either sign of A that is -min(rA, A + ε|A|), whose gradient takes fewer steps to find.
    """
    return -(log_ratio.exp() * advantages).clamp(max=advantages.add(advantages.abs(), alpha=clip))


def value_loss(values: Steps, returns: Steps, old_values: Steps | None = None, clip: float | None = None) -> Steps:
    """½(V - G)². With `clip`, a value gains nothing by moving further than that from its old one."""
    loss = F.mse_loss(values, returns, reduction="none")
    if clip is not None and old_values is not None:
        clipped_values = old_values + (values - old_values).clamp(-clip, clip)
        loss = torch.maximum(loss, (clipped_values - returns).square())
    return loss / 2


def entropy(logp: Actions) -> Steps:
    """-Σ p log p of normalised log-probabilities. Subtract it from a loss as a bonus for exploring."""
    return -(logp.exp() * logp.clamp(min=torch.finfo(logp.dtype).min)).sum(-1)


def squashed_log_prob(point: Actions, mean: Actions, log_std: Actions) -> Steps:
    """The log-density of tanh(u) at u = `point`, for u ~ N(mean, std) (Haarnoja et al. 2018, eq. 21)."""
    gaussian = -((point - mean) / log_std.exp()).square() / 2 - log_std - math.log(2 * math.pi) / 2
    log_slope = 2 * (math.log(2) - point - F.softplus(-2 * point))  # log(1 - tanh²u), finite for any u
    return (gaussian - log_slope).sum(-1)


def bradley_terry(chosen: Pairs, rejected: Pairs, label: Pairs | float = 1.0, margin: Pairs | float = 0.0) -> Pairs:
    """Cross-entropy between `label`, the probability that chosen wins, and σ(chosen - rejected - margin)."""
    lead = chosen - rejected - margin
    return -label * F.logsigmoid(lead) - (1 - label) * F.logsigmoid(-lead)


def ipo(chosen: Pairs, rejected: Pairs, label: Pairs | float, margin: Pairs | float, beta: float) -> Pairs:
    """(h - 1 / 2β)², for the lead h in log-ratio, and its mirror for a loss (Azar et al. 2023, eq. 17).

    `chosen` and `rejected` are β times the log-ratios. Unlike Bradley-Terry's, its optimum is finite on sure labels.
    """
    lead = (chosen - rejected - margin) / beta
    target = 1 / (2 * beta)
    return label * (lead - target).square() + (1 - label) * (lead + target).square()
