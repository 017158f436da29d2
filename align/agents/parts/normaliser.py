"""Running statistics that normalise what an agent sees. They are buffers, so that they are saved with its weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normaliser(nn.Module):
    """Standardises values by the running mean and variance of all that it has observed, which start at 0 and 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(1e-4).double())
        self.register_buffer("mean", torch.zeros(shape).double())
        self.register_buffer("variance", torch.ones(shape).double())

    def observe(self, batch: Tensor) -> None:
        batch_variance, batch_mean = torch.var_mean(batch.double(), 0, correction=0)
        self.count += len(batch)
        weight = len(batch) / self.count
        shift = batch_mean - self.mean
        self.mean += weight * shift
        self.variance += weight * (batch_variance - self.variance + (1 - weight) * shift.square())

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt().float()

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean.float()) / self.std).clamp(-10, 10)
