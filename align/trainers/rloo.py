"""RLOO (Ahmadian et al. 2024): a reply is one action, and its baseline is the mean of the others to its prompt.

The reply's summed log-ratio is part of its reward, so the optimum is PPO's.
"""

import torch

from align import rl
from align.options import RLOOOptions
from align.records import Metrics
from align.trainers.online import OnlineTrainer


class RLOOTrainer(OnlineTrainer):
    options: RLOOOptions

    def step(self) -> Metrics:
        # 1. Sample a group of replies to each prompt, and score them.
        rollout = self.collect()
        mask, groups = rollout.mask, rollout.group_numbers
        old_logp = rollout.replies.exact_logp(self.policy)  # the sampler's own in fp32, which saves a pass

        # 2. A reply's return is its score, less β times its KL from the reference model.
        kl = rl.kl_estimate(old_logp, rollout.ref_logp)
        rewards = rollout.token_rewards + rl.kl_shaped_rewards(rollout.final_rewards, kl, mask, self.kl.beta)

        # 3. Every token's advantage is that return less the mean of the others in the group. A user's --advantage
        # takes its place.
        relative = rl.within_groups(rl.leave_one_out, rewards.sum(1), groups)
        episodes = rl.Episodes.of_replies(rewards, torch.zeros_like(rewards), mask)
        advantages = self.objective.final_advantages(rollout.on_every_token(relative), episodes, groups)

        # 4. Update the policy on PPO's clipped surrogate. On a rollout's first update its gradient is REINFORCE's.
        actor = self.update_actor(rollout, old_logp, advantages, self.objective.loss)
        return self.finish_step(rollout, actor)
