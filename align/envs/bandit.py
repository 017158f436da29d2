"""The k-armed bandit: one state, and episodes of one pull."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np


class Bandit(gymnasium.Env[Any, Any]):
    """An arm pays its mean plus Gaussian noise. Unless `means` are given, they rise evenly from 0 to 1."""

    def __init__(self, arms: int = 2, means: Sequence[float] | None = None, noise: float = 1.0) -> None:
        self.means = np.linspace(0, 1, arms) if means is None else np.array(means, dtype=float)
        if self.means.ndim != 1 or not len(self.means) or not noise >= 0:
            raise ValueError("a bandit needs at least one arm, and noise of 0 or more")
        self.noise = noise
        self.observation_space = gymnasium.spaces.Discrete(1)
        self.action_space = gymnasium.spaces.Discrete(len(self.means))
        self.P = {0: {arm: [(1.0, 0, mean, True)] for arm, mean in enumerate(self.means)}}
        self.initial_state_distrib = np.ones(1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return 0, float(self.np_random.normal(self.means[action], self.noise)), True, False, {}
