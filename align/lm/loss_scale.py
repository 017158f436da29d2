"""Loss scaling (Micikevicius et al. 2018). In fp16 a gradient under 6e-8 is zero, and one over 65,504 is infinite."""

from dataclasses import dataclass

FIRST = 2.0**14
MOST = 2.0**24
STEPS_BEFORE_DOUBLING = 200


@dataclass
class LossScale:
    """What the loss is multiplied by for the backward pass. It stays near the most at which nothing overflows."""

    value: float = FIRST
    good_steps: int = 0  # since it last changed

    def lower(self) -> bool:
        """Answer an overflow. Returns False if the scale cannot be what caused it."""
        if self.value <= 1:
            return False
        self.value /= 4
        self.good_steps = 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps >= STEPS_BEFORE_DOUBLING:
            self.value = min(2 * self.value, MOST)
            self.good_steps = 0
