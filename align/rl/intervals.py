"""Standard errors and confidence intervals, where the measurements of one prompt form a cluster."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Z = 1.96  # for 95%


def standard_error(values: Tensor, clusters: Sequence[int] | Tensor) -> float | None:
    """Return the standard error of the mean, with each cluster as one draw, or None if there is only one cluster."""
    names, members = torch.as_tensor(clusters).cpu().unique(return_inverse=True)
    count = len(names)
    if count < 2:
        return None
    residuals = (values - values.mean()).double().cpu()
    cluster_residuals = torch.zeros(count, dtype=torch.float64).index_add(0, members, residuals)
    return math.sqrt(float(cluster_residuals.square().sum()) * count / (count - 1)) / len(values)


def share_interval(outcomes: Tensor, clusters: Sequence[int] | Tensor) -> list[float]:
    """Return Wilson's 95% interval for the mean of outcomes from 0 to 1, at their effective sample size."""
    share = float(outcomes.mean())
    error = standard_error(outcomes, clusters)
    if error:
        effective_size = min(len(outcomes), share * (1 - share) / error**2)
    else:
        effective_size = len(torch.as_tensor(clusters).unique())
    centre = share + Z**2 / (2 * effective_size)
    half_width = Z * math.sqrt(share * (1 - share) / effective_size + Z**2 / (4 * effective_size**2))
    bounds = [bound / (1 + Z**2 / effective_size) for bound in (centre - half_width, centre + half_width)]
    return [min(1.0, max(0.0, bound)) for bound in bounds]
