"""Environments stepped side by side.

An episode that ends is reset within the same step, so every row is a real transition, and its `next_observations` are
the final ones. Each episode has its own seed, so a checkpoint needs only the actions taken since it began.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from align.agents.parts.spaces import Spaces, is_atari, make_env
from align.errors import UserError
from align.options import AgentOptions
from align.system.seeds import generator


@dataclass(frozen=True)
class Transitions:
    """Arrays or tensors with the same leading axes."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any
    truncated: Any


class Environments:
    def __init__(self, options: AgentOptions, count: int, purpose: str = "training", **keywords: Any) -> None:
        self.name, self.envs = options.env, [make_env(options, **keywords) for _ in range(count)]
        self.spaces = Spaces(self.envs[0], options)
        self.finished: list[tuple[float, int]] = []  # the return and length of each episode, until someone takes them
        self._clip_rewards = is_atari(options.env)  # one scale for every game; returns stay the game's own
        self._first_seed = int(generator(options.seed, purpose).integers(2**30))
        self._episodes = 0
        self._seeds, self._returns = [0] * count, [0.0] * count
        self._taken: list[list[Any]] = [[] for _ in range(count)]
        self.observations = np.stack([self._reset(row) for row in range(count)])

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except Exception as error:  # its own code, on the user's --env-options
            raise UserError(f"{self.name} raised {type(error).__name__} in {method.__name__}: {error}") from error

    def _reset(self, row: int, seed: int | None = None) -> Any:
        if seed is None:
            seed, self._episodes = self._first_seed + self._episodes, self._episodes + 1
        self._seeds[row], self._returns[row], self._taken[row] = seed, 0.0, []
        return self.spaces.observe(self._call(self.envs[row].reset, seed=seed)[0])

    def _advance(self, row: int, action: Any) -> tuple[Any, float, bool, bool]:
        observation, reward, terminated, truncated, _ = self._call(self.envs[row].step, self.spaces.act(action))
        self._taken[row].append(action)
        self._returns[row] += float(reward)
        return self.spaces.observe(observation), float(reward), terminated, truncated

    def step(self, actions: Any, running: Any = None) -> Transitions:
        """Rows that are not `running` stand still, and their results mean nothing."""
        before, reached, count = self.observations, self.observations.copy(), len(self.envs)
        rewards, terminated, truncated = np.zeros(count, np.float32), np.zeros(count, bool), np.zeros(count, bool)
        ended, total = [], 0.0
        for row, action in enumerate(actions.tolist()):
            if running is None or running[row]:
                reached[row], rewards[row], terminated[row], truncated[row] = outcome = self._advance(row, action)
                total += outcome[1]
                if outcome[2] or outcome[3]:
                    ended.append(row)
        if not (abs(total) < 1e38 and (self.spaces.pixels or np.isfinite(reached).all())):
            raise UserError(f"{self.name} gave a reward or an observation that is not finite.")
        self.observations = reached.copy() if ended else reached
        for row in ended:
            self.finished.append((self._returns[row], len(self._taken[row])))
            self.observations[row] = self._reset(row)
        return Transitions(
            before, actions, np.sign(rewards) if self._clip_rewards else rewards, reached, terminated, truncated
        )

    def state_dict(self) -> dict[str, Any]:
        observations = torch.from_numpy(self.observations.copy())
        return {
            "episodes": self._episodes,
            "seeds": list(self._seeds),
            "taken": [list(t) for t in self._taken],
            "observations": observations,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Play each episode again up to where it was. One that its seed does not repeat starts afresh."""
        self._episodes = state["episodes"]
        for row, (seed, taken) in enumerate(zip(state["seeds"], state["taken"], strict=True)):
            observation, ended = self._reset(row, seed), False
            for action in taken:
                observation, _, terminated, truncated = self._advance(row, action)
                if ended := terminated or truncated:
                    break
            repeated = not ended and np.array_equal(observation, state["observations"][row].numpy())
            self.observations[row] = observation if repeated else self._reset(row)

    def close(self) -> None:
        for env in self.envs:
            env.close()
