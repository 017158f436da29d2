"""How a rate changes over a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The share of the full rate. It rises over the first `warm_up` of the run, then falls to 0 at `steps`."""

    steps: int
    warm_up: float = 0.0
    start: int = 0  # a step on the falling line, and the line's height there
    level: float = 1.0
    rise_from: float = 0.0  # the step at which the rising line leaves zero

    @property
    def _warm_up_steps(self) -> float:
        return max(self.warm_up * self.steps, 1.0)

    def share(self, step: int) -> float:
        """Return the share of the full rate. `step` counts from 0, so the last one still has some."""
        rising = (step + 1 - self.rise_from) / self._warm_up_steps
        falling = self.level * (1 - (step - self.start) / (self.steps - self.start))
        return max(0.0, min(rising, falling))

    def extended(self, done: int, steps: int) -> "Schedule":
        """Return the schedule for more steps. It warms up from the present rate to that of a run that long."""
        if steps == self.steps:
            return self
        start = min(done, steps - 1)
        warm_up_steps = Schedule(steps, self.warm_up)._warm_up_steps
        rise_from = done - self.share(done - 1) * warm_up_steps
        return Schedule(steps, self.warm_up, start, 1 - start / steps, rise_from)
