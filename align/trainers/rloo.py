"""RLOO (Ahmadian et al. 2024): a reply is one action, and its baseline is the mean of the others to its prompt.

The reply's summed log-ratio is part of its reward, so the optimum is PPO's. On a rollout's first update the clipped
surrogate's gradient is REINFORCE's; later updates are clipped token by token.
"""

from torch import Tensor

from align import rl
from align.objectives import Episodes, Objective
from align.options import RLOOOptions
from align.records import Metrics
from align.trainers.online import OnlineTrainer


class RLOOTrainer(OnlineTrainer):
    def __init__(self, options: RLOOOptions) -> None:
        super().__init__(options, Objective(options, self._baseline))

    def step(self) -> Metrics:
        rollout = self.collect()
        logp = rollout.replies.exact_logp(self.policy)
        rewards = rollout.rewards(rl.kl_estimate(logp, rollout.ref_logp), self.kl.beta)
        episodes = Episodes.of_replies(rewards, rewards.new_zeros(rewards.shape), rollout.mask)
        return self.improve(rollout, self.objective.advantages(episodes, rollout.prompts), logp)

    def _baseline(self, episodes: Episodes) -> Tensor:
        return rl.leave_one_out(episodes.rewards.sum(1).view(-1, self.options.group_size)).view(-1, 1) * episodes.mask
