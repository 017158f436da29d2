"""What every language-model trainer shares: the optimiser of the model that it is for, and the schedule."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from align import lm, rl
from align.options.shared import LanguageTraining

WARM_UP = 0.05
RATE, AT_WEIGHTS = 5e-5, 140e6  # the default, and the size above which it falls: 5e-6 at 1.4B


class Trainer:
    optimiser: lm.Optimiser
    floor = float("-inf")

    def __init__(self, options: LanguageTraining, steps: int, fewest_between_evaluations: int) -> None:
        self.done, self.steps, self.schedule = 0, steps, rl.Schedule(steps, WARM_UP)
        self.eval_every = options.eval_every or max(steps // 10, fewest_between_evaluations)
        self._peak_rate = options.learning_rate

    @property
    def rate(self) -> float:
        size = sum(master.numel() for master in self.optimiser.masters.values())
        return (self._peak_rate or RATE * min(1.0, AT_WEIGHTS / size)) * self.schedule.share(self.done)

    def weights(self) -> dict[str, Tensor]:
        return self.optimiser.weights()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        self.optimiser.load_weights(weights)

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "schedule": asdict(self.schedule), "model": self.optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.schedule = rl.Schedule(**state["schedule"]).extended(self.done, self.steps)
        self.optimiser.load_state_dict(state["model"])
