"""PPO (Schulman et al. 2017): many small updates on each rollout, with a loss that gains nothing by moving far.

Its advantages and policy loss are the very ones that train language models. To a user's loss, each step is a reply of
one token, and the reference is the starting policy.
"""

import statistics

import torch

from align import rl
from align.agents.parts.networks import target_of
from align.agents.parts.on_policy import OnPolicyAgent
from align.agents.parts.policies import entropy
from align.objectives import Objective
from align.options.agents import PPOAgentOptions
from align.records import Metrics
from align.system.functions import refuse_unused


class PPO(OnPolicyAgent[PPOAgentOptions]):
    def build(self) -> None:
        super().build()
        self.objective, self.reference = Objective(self.options), target_of(self.network)
        refuse_unused(self.options.settings, self.objective.functions)

    def learn(self) -> Metrics:
        options, losses = self.options, []
        if options.clip_decay:
            self.objective.clip = options.clip * self.schedule.share(self.done)
        rollout = self.collect(options.horizon)
        one_group = torch.zeros(len(self.envs.envs), dtype=torch.long, device=self.device)
        advantages = rollout.flat(self.objective.advantages(rollout.episodes, one_group))
        returns = rollout.flat(rollout.episodes.gae(options.gamma, options.lam)[1])
        ref_logp = self.reference.policy(rollout.observations).log_prob(rollout.actions)
        columns = (rollout.observations, rollout.actions, returns, rollout.logp, ref_logp, advantages)

        for rows in self.minibatches(len(returns), options.epochs, options.minibatches):
            observations, actions, targets, old, reference, advantage = (x[rows] for x in columns)
            policy, values = self.network.forward(observations)
            logp, entropies = policy.log_prob(actions), entropy(policy) if self.objective.needs_entropy else None
            loss = self.objective.step_loss(logp, old, reference, entropies, advantage)
            loss = loss.add(rl.value_loss(values, targets), alpha=options.value_coef)
            losses.append(self.descent.minimise(loss.mean(), self.share))
        return {
            "loss": statistics.fmean(losses),
            "update_kl": float(rl.kl_estimate(old, logp.detach(), "k3").mean()),
            "explained_variance": float(rl.explained_variance(rollout.flat(rollout.episodes.values), returns)),
        }
