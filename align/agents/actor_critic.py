"""One-step actor-critic (Sutton and Barto 2018, section 13.5): after every step, the TD error trains both networks."""

from align import rl
from align.agents.parts.on_policy import OnPolicyAgent
from align.options.agents import ActorCriticOptions
from align.records import Metrics


class ActorCritic(OnPolicyAgent[ActorCriticOptions]):
    def learn(self) -> Metrics:
        rollout = self.collect(horizon=1)
        step = rollout.episodes
        targets = rollout.flat(rl.td_target(step.rewards, step.next_values, step.terminated, self.options.gamma))
        policy, values = self.network(rollout.observations)
        td_errors = targets - values.detach()
        loss = self.policy_gradient_loss(policy, rollout.actions, td_errors) + rl.value_loss(values, targets)
        return {"loss": self.optimiser.minimise(loss.mean(), self.rate_factor)}
