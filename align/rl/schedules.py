"""How a rate changes over a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The share of the full rate. It rises over the first `warm_up` of the run, then falls to 0 at `steps`."""

    steps: int
    warm_up: float = 0.0
    start: int = 0  # where the fall begins, and the share there
    level: float = 1.0

    def share(self, step: int) -> float:
        """`step` counts from 0, so the last one still has some rate."""
        falling = self.level * (1 - (step - self.start) / (self.steps - self.start))
        return max(0.0, min((step + 1) / max(self.warm_up * self.steps, 1.0), falling))

    def extended(self, done: int, steps: int) -> "Schedule":
        """For a run that has been given more steps: it falls from where it is now, and never jumps."""
        if steps == self.steps:
            return self
        reached = Schedule(self.steps, 0.0, self.start, self.level).share(min(done, self.steps - 1))
        return Schedule(steps, self.warm_up * self.steps / steps, done, reached)
