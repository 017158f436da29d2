"""GRPO (Shao et al. 2024): a reply's baseline is its group's mean, and the KL is a term of the loss.

The paper divides by each group's spread, which overweights prompts that are very easy or very hard, and by each reply's
length, which makes a long wrong answer cheap (Liu et al. 2025). Only `--form paper` does either.
"""

from functools import partial

import torch
from torch import Tensor

from align import rl
from align.objectives import PolicyBatch
from align.options import GRPOOptions
from align.records import Metrics
from align.trainers.online import OnlineTrainer


class GRPOTrainer(OnlineTrainer):
    options: GRPOOptions

    def step(self) -> Metrics:
        as_in_paper = self.options.form == "paper"

        # 1. Sample a group of replies to each prompt, and score them.
        rollout = self.collect()
        rewards, groups = rollout.rewards, rollout.group_numbers

        # 2. Every token's advantage is its reply's score less the group's mean. A user's --advantage takes its place.
        relative = rl.within_groups(partial(rl.group_relative, by_spread=as_in_paper), rewards.sum(1), groups)
        episodes = rl.Episodes.of_replies(rewards, torch.zeros_like(rewards), rollout.mask)
        advantages = self.objective.final_advantages(rollout.on_every_token(relative), episodes, groups)

        # 3. Update the policy. Nothing above needs the old log-probabilities, so where the sampler's are not exact,
        # the first training pass finds them.
        old_logp = rollout.replies.logp if self.policy.samples_exactly else None
        actor = self.update_actor(rollout, old_logp, advantages, self.actor_loss, weigh_replies_equally=as_in_paper)
        return self.finish_step(rollout, actor)

    def actor_loss(self, batch: PolicyBatch) -> Tensor:
        """Return each token's clipped surrogate, plus β times its KL from the reference model."""
        surrogate = rl.clipped_surrogate(batch.logp - batch.old_logp, batch.advantages, self.options.clip)
        losses = self.objective.final_loss(surrogate, batch)  # with any --loss and --entropy-coef
        return losses + self.kl.beta * rl.kl_estimate(batch.logp, batch.ref_logp, "k3")
