"""How sure a measured mean is, when the measurements of one prompt go together."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Z = 1.96  # for 95%


def standard_error(values: Tensor, clusters: Sequence[int] | Tensor) -> float | None:
    """Of the mean, with each cluster as one draw. None where there is only one."""
    names, members = torch.as_tensor(clusters).cpu().unique(return_inverse=True)
    if (count := len(names)) < 2:
        return None
    residuals = torch.zeros(count, dtype=torch.float64).index_add(0, members, (values - values.mean()).double().cpu())
    return math.sqrt(float(residuals.square().sum()) * count / (count - 1)) / len(values)


def share_interval(outcomes: Tensor, clusters: Sequence[int] | Tensor) -> list[float]:
    """Wilson's 95% interval for the mean of outcomes from 0 to 1, on as many independent ones as they are worth."""
    share, error = float(outcomes.mean()), standard_error(outcomes, clusters)
    count = min(len(outcomes), share * (1 - share) / error**2) if error else len(torch.as_tensor(clusters).unique())
    centre, half = share + Z**2 / (2 * count), Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return [min(1.0, max(0.0, (centre + sign * half) / (1 + Z**2 / count))) for sign in (-1, 1)]
