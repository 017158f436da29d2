"""Environments stepped side by side.

An episode that ends is reset within the same step, so every row is a real transition, and its `next_observations` are
the final ones. Each episode has its own seed, so a checkpoint needs only the actions taken since it began.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from align.agents.parts.spaces import Spaces, is_atari, make_env
from align.errors import UserError
from align.options import AgentOptions
from align.system.seeds import generator


@dataclass(frozen=True)
class Transitions:
    """Holds arrays or tensors with the same leading axes."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any
    truncated: Any


class FinishedEpisode(NamedTuple):
    total_reward: float
    length: int


class Environments:
    def __init__(self, options: AgentOptions, count: int, purpose: str = "training", **keywords: Any) -> None:
        self.name = options.env
        self.envs = [make_env(options, **keywords) for _ in range(count)]
        self.spaces = Spaces(self.envs[0], options)
        self.finished: list[FinishedEpisode] = []  # whoever reads it clears it
        self._clip_rewards = is_atari(options.env)  # one scale for every game; returns stay the game's own
        self._first_seed = int(generator(options.seed, purpose).integers(2**30))
        self._episodes_begun = 0
        # These describe the episode that each environment is in.
        self._seeds = [0] * count
        self._returns = [0.0] * count
        self._actions_taken: list[list[Any]] = [[] for _ in range(count)]
        self.observations = np.stack([self._reset(row) for row in range(count)])

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except Exception as error:  # the environment's own code, run on the user's --env-options
            raise UserError(f"{self.name} raised {type(error).__name__} in {method.__name__}: {error}") from error

    def _reset(self, row: int, seed: int | None = None) -> Any:
        """Begin an episode in one environment, by default with the next seed, and return its first observation."""
        if seed is None:
            seed = self._first_seed + self._episodes_begun
            self._episodes_begun += 1
        self._seeds[row] = seed
        self._returns[row] = 0.0
        self._actions_taken[row] = []
        observation, _ = self._call(self.envs[row].reset, seed=seed)
        return self.spaces.from_env(observation)

    def _step_one(self, row: int, action: Any) -> tuple[Any, float, bool, bool]:
        """Step one environment, and return its observation, reward, terminated and truncated."""
        observation, reward, terminated, truncated, _ = self._call(self.envs[row].step, self.spaces.to_env(action))
        self._actions_taken[row].append(action)
        self._returns[row] += float(reward)
        return self.spaces.from_env(observation), float(reward), terminated, truncated

    def step(self, actions: Any, running: Any = None) -> Transitions:
        """Take an action in each environment. Rows that are not `running` stand still, and have no real results."""
        observations = self.observations
        next_observations = observations.copy()
        count = len(self.envs)
        rewards = np.zeros(count, np.float32)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        ended_rows = []
        reward_sum = 0.0
        for row, action in enumerate(actions.tolist()):
            if running is None or running[row]:
                next_observations[row], reward, is_terminal, is_cut = self._step_one(row, action)
                rewards[row] = reward
                reward_sum += reward
                if is_terminal or is_cut:
                    terminated[row], truncated[row] = is_terminal, is_cut
                    ended_rows.append(row)
        rewards_are_finite = abs(reward_sum) < 1e38  # in fp32
        observations_are_finite = self.spaces.pixels or np.isfinite(next_observations).all()
        if not (rewards_are_finite and observations_are_finite):
            raise UserError(f"{self.name} gave a reward or an observation that is not finite.")

        self.observations = next_observations.copy() if ended_rows else next_observations
        for row in ended_rows:
            self.finished.append(FinishedEpisode(self._returns[row], len(self._actions_taken[row])))
            self.observations[row] = self._reset(row)
        if self._clip_rewards:
            rewards = np.sign(rewards)
        return Transitions(observations, actions, rewards, next_observations, terminated, truncated)

    def state_dict(self) -> dict[str, Any]:
        return {
            "episodes": self._episodes_begun,
            "seeds": list(self._seeds),
            "taken": [list(actions) for actions in self._actions_taken],
            "observations": torch.from_numpy(self.observations.copy()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Play each episode again up to where it was. One that its seed does not repeat starts afresh."""
        self._episodes_begun = state["episodes"]
        for row, (seed, actions) in enumerate(zip(state["seeds"], state["taken"], strict=True)):
            observation = self._play_again(row, seed, actions)
            repeated = observation is not None and np.array_equal(observation, state["observations"][row].numpy())
            self.observations[row] = observation if repeated else self._reset(row)

    def _play_again(self, row: int, seed: int, actions: list[Any]) -> Any:
        """Return the observation that these actions lead to, or None if they end the episode."""
        observation = self._reset(row, seed)
        for action in actions:
            observation, _, terminated, truncated = self._step_one(row, action)
            if terminated or truncated:
                return None
        return observation

    def close(self) -> None:
        for env in self.envs:
            env.close()
