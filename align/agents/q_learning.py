"""Q-learning (Watkins 1989): Q(s, a) ← Q(s, a) + α (r + γ max Q(s', ·) - Q(s, a)), whatever policy is acting."""

import statistics

import torch
from torch import Tensor

from align import rl
from align.agents.parts.agent import Agent
from align.agents.parts.off_policy import MAX_STEPS_PER_LOG, epsilon
from align.errors import UserError
from align.options.agents import QLearningOptions
from align.records import Metrics


class QLearning(Agent[QLearningOptions]):
    q: Tensor

    def build(self) -> None:
        if self.spaces.table_shape is None:
            raise UserError(
                f"A table needs numbered states, and {self.options.env} has {self.spaces.observation}. Try dqn."
            )
        self.register_buffer("q", torch.zeros(*self.spaces.table_shape, self.spaces.actions))

    def states(self, observations: Tensor) -> tuple[Tensor, ...]:
        """Return the table's index for each of these one-hot observations."""
        return tuple(part.argmax(1) for part in observations.split(self.spaces.table_shape, 1))

    def learn(self) -> Metrics:
        """Play one episode, and update the table after each of its steps."""
        options = self.options
        losses = []
        end = min(self.done + MAX_STEPS_PER_LOG, self.steps)
        while self.done < end and not self.envs.finished:
            state = self.states(self.tensor(self.envs.observations))
            q_values = self.q[tuple(map(int, state))]  # a view, through which the table is updated
            rate = options.learning_rate * self.schedule.share(self.done)
            if self.random.random() < epsilon(options, self.done / options.steps):
                action = self.random.integers(len(q_values), size=1)
            else:
                action = q_values.argmax(0, keepdim=True).cpu().numpy()
            step = self.interact(action)
            next_value = self.values(self.tensor(step.next_observations))
            reward, terminated = self.tensor(step.rewards), self.tensor(step.terminated)
            error = rl.td_error(reward, q_values[action], next_value, terminated, options.gamma)
            q_values[action] += rate * error
            losses.append(float(error) ** 2 / 2)
        return {"loss": statistics.fmean(losses), "epsilon": epsilon(options, self.done / options.steps)}

    def best_actions(self, observations: Tensor) -> Tensor:
        return self.q[self.states(observations)].argmax(1)

    def values(self, observations: Tensor) -> Tensor:
        return self.q[self.states(observations)].amax(1)
