"""REINFORCE (Williams 1992): make each action likelier in proportion to the return that followed it.

A baseline leaves the gradient's mean as it is, and lowers its variance. Nothing is bootstrapped, so an episode that a
time limit cuts counts only what it earned.
"""

from torch import Tensor

from align import rl
from align.agents.parts.on_policy import OnPolicyAgent, Rollout
from align.options.agents import ReinforceOptions
from align.records import Metrics


class Reinforce(OnPolicyAgent[ReinforceOptions]):
    def learn(self) -> Metrics:
        rollout = self.collect(horizon=None)
        return {"loss": self.optimiser.minimise(self.loss(rollout), self.rate_factor)}

    def loss(self, rollout: Rollout) -> Tensor:
        episodes = rollout.episodes
        ended = episodes.terminated | episodes.truncated
        returns = rollout.flat(rl.discounted_returns(episodes.rewards, ended, self.options.gamma))
        policy, values = self.network(rollout.observations)
        advantages = returns - values.detach() if self.options.baseline else returns
        # Without a baseline the critic still learns, so that its values can be drawn, but it steers nothing.
        losses = self.policy_gradient_loss(policy, rollout.actions, advantages) + rl.value_loss(values, returns)
        return losses.sum() / len(episodes.mask)  # dividing by the steps, which the policy decides, would bias it
