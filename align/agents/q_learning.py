"""Q-learning (Watkins 1989): Q(s, a) ← Q(s, a) + α (r + γ max Q(s', ·) - Q(s, a)), whatever policy is acting."""

import statistics

import torch
from torch import Tensor

from align import rl
from align.agents.parts.agent import Agent
from align.agents.parts.off_policy import LONGEST_STRETCH, epsilon
from align.errors import UserError
from align.options.agents import QLearningOptions
from align.records import Metrics


class QLearning(Agent[QLearningOptions]):
    q: Tensor

    def build(self) -> None:
        if self.spaces.table is None:
            raise UserError(
                f"A table needs numbered states, and {self.options.env} has {self.spaces.observation}. Try dqn."
            )
        self.register_buffer("q", torch.zeros(*self.spaces.table, self.spaces.actions))

    def states(self, observations: Tensor) -> tuple[Tensor, ...]:
        """The table's index for each of these one-hot observations."""
        return tuple(part.argmax(1) for part in observations.split(self.spaces.table, 1))

    def learn(self) -> Metrics:
        """One episode."""
        options, errors, end = self.options, [], min(self.done + LONGEST_STRETCH, self.steps)
        while self.done < end and not self.envs.finished:
            row = self.q[tuple(map(int, self.states(self.tensor(self.envs.observations))))]
            rate = options.learning_rate * self.schedule.share(self.done)
            exploring = self.random.random() < epsilon(options, self.done / options.steps)
            action = self.random.integers(len(row), size=1) if exploring else row.argmax(0, keepdim=True).cpu().numpy()
            step = self.interact(action)
            following = self.values(self.tensor(step.next_observations))
            error = rl.td_error(
                self.tensor(step.rewards), row[action], following, self.tensor(step.terminated), options.gamma
            )
            row[action] += rate * error
            errors.append(float(error) ** 2 / 2)
        return {"loss": statistics.fmean(errors), "epsilon": epsilon(options, self.done / options.steps)}

    def best_actions(self, observations: Tensor) -> Tensor:
        return self.q[self.states(observations)].argmax(1)

    def values(self, observations: Tensor) -> Tensor:
        return self.q[self.states(observations)].amax(1)
