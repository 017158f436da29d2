"""A2C, the synchronous form of Mnih et al. 2016: a few steps in each of several environments, then one update."""

from align import rl
from align.agents.parts.on_policy import OnPolicyAgent
from align.options.agents import A2COptions
from align.records import Metrics


class A2C(OnPolicyAgent[A2COptions]):
    def learn(self) -> Metrics:
        options = self.options
        rollout = self.collect(options.horizon)
        advantages, returns = rollout.gae(options.gamma, options.lam)
        policy, values = self.network(rollout.observations)
        policy_loss = self.policy_gradient_loss(policy, rollout.actions, advantages)
        loss = policy_loss + options.value_coef * rl.value_loss(values, returns)
        return {"loss": self.optimiser.minimise(loss.mean(), self.rate_factor)}
