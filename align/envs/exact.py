"""Exact answers for finite Markov decision processes (Sutton and Barto 2018, chapter 4)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from align.errors import UserError

Array = NDArray[Any]

MAX_SWEEPS = 100_000


@dataclass(frozen=True)
class MDP:
    """A policy is [states, actions] probabilities, or one action for each state."""

    transitions: Array  # [states, actions, states]; what a row lacks of 1 is the chance that the episode ends
    rewards: Array  # [states, actions], in expectation
    start: Array  # [states]
    gamma: float

    @classmethod
    def of(cls, env: Any, gamma: float) -> "MDP":
        """Build the MDP of an environment with a table `P`: ours, and Gymnasium's FrozenLake, CliffWalking and Taxi."""
        env = env.unwrapped
        if not hasattr(env, "P"):
            raise UserError(f"{type(env).__name__} has no table of transitions, P, so it cannot be solved exactly.")
        shape = len(env.P), len(env.P[0])
        transitions, rewards = np.zeros((*shape, shape[0])), np.zeros(shape)
        for state, action in np.ndindex(shape):
            for chance, next_state, reward, terminated in env.P[state][action]:
                rewards[state, action] += chance * reward
                if not terminated:
                    transitions[state, action, next_state] += chance
        return cls(transitions, rewards, np.asarray(env.initial_state_distrib), gamma)

    def _probabilities(self, policy: Array) -> Array:
        policy = np.asarray(policy)
        return np.eye(self.rewards.shape[1])[policy] if policy.ndim == 1 else policy

    def values(self, policy: Array) -> Array:
        """Policy evaluation: V = (I - γ P_π)⁻¹ r_π."""
        policy = self._probabilities(policy)
        moves = np.einsum("sa,sat->st", policy, self.transitions)
        try:
            return np.linalg.solve(np.eye(len(moves)) - self.gamma * moves, (policy * self.rewards).sum(1))
        except np.linalg.LinAlgError:
            raise UserError("From some state this policy never ends, so with γ = 1 it has no value.") from None

    def q_values(self, values: Array) -> Array:
        """Q(s, a) = r(s, a) + γ Σ P(s' | s, a) V(s')."""
        return self.rewards + self.gamma * self.transitions @ values

    def advantages(self, policy: Array) -> Array:
        """A(s, a) = Q(s, a) - V(s)."""
        values = self.values(policy)
        return self.q_values(values) - values[:, None]

    def value_iteration(self, tolerance: float = 1e-10) -> Array:
        """Return V*, found by repeating V ← max_a Q."""
        values = np.zeros(len(self.rewards))
        for _ in range(MAX_SWEEPS):
            previous = values
            values = self.q_values(previous).max(1)
            if np.abs(values - previous).max() <= tolerance:
                return values
        raise UserError(f"The values still change after {MAX_SWEEPS:,} sweeps. Try a γ further below 1.")

    def policy_iteration(self) -> Array:
        """Return a best action for each state, by turns of evaluating a policy and acting greedily on its values."""
        actions = self.advantages(np.full(self.rewards.shape, 1 / self.rewards.shape[1])).argmax(1)
        while True:
            advantages = self.advantages(actions)
            can_improve = advantages.max(1) > 1e-10
            if not can_improve.any():
                return actions
            actions = np.where(can_improve, advantages.argmax(1), actions)
