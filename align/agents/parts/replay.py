"""The replay: a ring that holds each observation once, and of a stack of frames only the newest."""

from typing import Any

import numpy as np
import torch

from align.agents.parts.environments import Transitions
from align.agents.parts.spaces import Spaces


class Replay:
    """A slot holds a frame, and the action and reward that led to it. An episode's first frame has age 0."""

    def __init__(self, spaces: Spaces, size: int) -> None:
        self.pixels, self.stack = spaces.pixels, spaces.shape[0] if spaces.pixels else 1
        self.size, self.written = size, 0
        self.slots: dict[str, Any] = {
            "frame": np.zeros((size, *spaces.shape[spaces.pixels :]), np.uint8 if spaces.pixels else np.float32),
            "action": np.zeros(size, np.int64) if spaces.discrete else np.zeros((size, spaces.actions), np.float32),
            "reward": np.zeros(size, np.float32),
            "terminated": np.zeros(size, bool),
            "truncated": np.zeros(size, bool),
            "age": np.zeros(size, np.int64),
        }

    def add(self, step: Transitions) -> None:
        """One environment's transition."""
        slots, last = self.slots, (self.written - 1) % self.size
        before, after = (x[0, -1] if self.pixels else x[0] for x in (step.observations, step.next_observations))
        goes_on = self.written and not (slots["terminated"][last] or slots["truncated"][last])
        age = slots["age"][last] if goes_on and np.array_equal(slots["frame"][last], before) else 0
        if not age:
            self._write(before, 0, 0.0, False, False, 0)
        self._write(after, step.actions[0], step.rewards[0], step.terminated[0], step.truncated[0], age + 1)

    def _write(self, *values: Any) -> None:
        for array, value in zip(self.slots.values(), values, strict=True):
            array[self.written % self.size] = value
        self.written += 1

    def sample(self, count: int, random: np.random.Generator) -> Transitions:
        slots = self.slots
        oldest = self.written - self.size + self.stack if self.written > self.size else 1  # its earlier frames remain
        places = random.integers(oldest, self.written, count) % self.size
        while (first := slots["age"][places] == 0).any():
            places[first] = random.integers(oldest, self.written, first.sum()) % self.size
        back = np.minimum(
            np.arange(self.stack, -1, -1), slots["age"][places, None]
        )  # a new episode repeats its first frame
        frames = slots["frame"][places[:, None] - back]
        before, after = (frames[:, :-1], frames[:, 1:]) if self.pixels else (frames[:, 0], frames[:, 1])
        action, reward, terminated, truncated = (
            slots[name][places] for name in ("action", "reward", "terminated", "truncated")
        )
        return Transitions(before, action, reward, after, terminated, truncated)

    def state_dict(self) -> dict[str, Any]:
        return {"written": self.written} | {
            name: torch.from_numpy(array[: self.written]) for name, array in self.slots.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        for name, array in self.slots.items():
            array[: self.written] = state[name].numpy()
