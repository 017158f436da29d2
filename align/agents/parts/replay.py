"""The replay buffer: a ring that holds each observation once, and of a stack of frames only the newest."""

from typing import Any

import numpy as np
import torch

from align.agents.parts.environments import Transitions
from align.agents.parts.spaces import Spaces


class Replay:
    """A slot holds a frame, and the action and reward that led to it. An episode's first frame has age 0."""

    def __init__(self, spaces: Spaces, size: int) -> None:
        self.pixels = spaces.pixels
        self.stack = spaces.shape[0] if spaces.pixels else 1  # frames in an observation
        self.size = size
        self.written = 0
        frame_shape = spaces.shape[1:] if spaces.pixels else spaces.shape
        self.slots: dict[str, Any] = {
            "frame": np.zeros((size, *frame_shape), np.uint8 if spaces.pixels else np.float32),
            "action": np.zeros(size, np.int64) if spaces.discrete else np.zeros((size, spaces.actions), np.float32),
            "reward": np.zeros(size, np.float32),
            "terminated": np.zeros(size, bool),
            "truncated": np.zeros(size, bool),
            "age": np.zeros(size, np.int64),
        }

    def add(self, step: Transitions) -> None:
        """Store the transition of a single environment."""
        slots = self.slots
        frame, next_frame = step.observations[0], step.next_observations[0]
        if self.pixels:
            frame, next_frame = frame[-1], next_frame[-1]
        last = (self.written - 1) % self.size
        in_episode = self.written > 0 and not (slots["terminated"][last] or slots["truncated"][last])
        if in_episode and np.array_equal(slots["frame"][last], frame):
            age = slots["age"][last]
        else:
            age = 0
            self._write(frame, action=0, reward=0.0, terminated=False, truncated=False, age=age)
        self._write(next_frame, step.actions[0], step.rewards[0], step.terminated[0], step.truncated[0], age + 1)

    def _write(self, frame: Any, action: Any, reward: float, terminated: bool, truncated: bool, age: int) -> None:
        slots = self.slots
        index = self.written % self.size
        slots["frame"][index] = frame
        slots["action"][index] = action
        slots["reward"][index] = reward
        slots["terminated"][index] = terminated
        slots["truncated"][index] = truncated
        slots["age"][index] = age
        self.written += 1

    def sample(self, count: int, random: np.random.Generator) -> Transitions:
        slots = self.slots
        indices = self._draw_indices(count, random)
        # A stack never reaches back into an earlier episode: it repeats its episode's first frame.
        steps_back = np.minimum(np.arange(self.stack, -1, -1), slots["age"][indices, None])
        frames = slots["frame"][indices[:, None] - steps_back]
        return Transitions(
            observations=frames[:, :-1] if self.pixels else frames[:, 0],
            actions=slots["action"][indices],
            rewards=slots["reward"][indices],
            next_observations=frames[:, 1:] if self.pixels else frames[:, 1],
            terminated=slots["terminated"][indices],
            truncated=slots["truncated"][indices],
        )

    def _draw_indices(self, count: int, random: np.random.Generator) -> Any:
        """Draw slots that end a transition, and whose earlier frames have not been overwritten."""
        oldest = self.written - self.size + self.stack if self.written > self.size else 1
        indices = random.integers(oldest, self.written, count) % self.size
        while (begins_episode := self.slots["age"][indices] == 0).any():
            indices[begins_episode] = random.integers(oldest, self.written, begins_episode.sum()) % self.size
        return indices

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: torch.from_numpy(array[: self.written]) for name, array in self.slots.items()}
        return {"written": self.written, **arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        for name, array in self.slots.items():
            array[: self.written] = state[name].numpy()
