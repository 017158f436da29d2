"""PPO (Schulman et al. 2017): many small updates on each rollout, with a loss that gains nothing by moving far.

Its advantages and policy loss are the very ones that train language models. To a user's loss, each step is a reply of
one token, and the reference is the starting policy.
"""

import statistics

import torch

from align import rl
from align.agents.parts.networks import frozen_copy
from align.agents.parts.on_policy import OnPolicyAgent
from align.agents.parts.policies import entropy
from align.objectives import Objective
from align.options.agents import PPOAgentOptions
from align.records import Metrics
from align.system.functions import refuse_unused


class PPO(OnPolicyAgent[PPOAgentOptions]):
    def build(self) -> None:
        super().build()
        self.objective = Objective(self.options)
        self.reference = frozen_copy(self.network)
        refuse_unused(self.options.settings, self.objective.functions)

    def learn(self) -> Metrics:
        options = self.options
        if options.clip_decay:
            self.objective.clip = options.clip * self.schedule.share(self.done)
        rollout = self.collect(options.horizon)
        one_group = torch.zeros(len(self.envs.envs), dtype=torch.long, device=self.device)
        advantages = rollout.flat(self.objective.advantages(rollout.episodes, one_group))
        _, returns = rollout.episodes.gae(options.gamma, options.lam)
        returns = rollout.flat(returns)
        ref_logp = self.reference.policy(rollout.observations).log_prob(rollout.actions)

        losses = []
        for rows in self.minibatches(len(returns), options.epochs, options.minibatches):
            policy, values = self.network.forward(rollout.observations[rows])
            logp = policy.log_prob(rollout.actions[rows])
            old_logp = rollout.logp[rows]
            entropies = entropy(policy) if self.objective.needs_entropy else None
            policy_loss = self.objective.step_loss(logp, old_logp, ref_logp[rows], entropies, advantages[rows])
            loss = policy_loss.add(rl.value_loss(values, returns[rows]), alpha=options.value_coef)
            losses.append(self.optimiser.minimise(loss.mean(), self.rate_factor))
        return {
            "loss": statistics.fmean(losses),
            "update_kl": float(rl.kl_estimate(old_logp, logp.detach(), "k3").mean()),
            "explained_variance": float(rl.explained_variance(rollout.flat(rollout.episodes.values), returns)),
        }
