"""GRPO (Shao et al. 2024): a reply's baseline is its group's mean, and the KL is a term of the loss.

The paper divides by each group's spread, which overweights prompts that are very easy or very hard, and by each reply's
length, which makes a long wrong answer cheap (Liu et al. 2025). By default we do neither.
"""

import torch
from torch import Tensor

from align import lm, rl
from align.objectives import Episodes, Objective
from align.options import GRPOOptions
from align.records import Metrics
from align.rollouts.collector import Rollout
from align.trainers.online import OnlineTrainer


class GRPOTrainer(OnlineTrainer):
    options: GRPOOptions

    def __init__(self, options: GRPOOptions) -> None:
        super().__init__(options, Objective(options, self._baseline))

    def step(self) -> Metrics:
        rollout = self.collect()
        nothing = torch.zeros_like(rollout.ref_logp)
        episodes = Episodes.of_replies(rollout.rewards(nothing, 0.0), nothing, rollout.mask)
        logp = rollout.replies.logp if self.policy.samples_exactly else None  # or the first training pass finds them
        return self.improve(rollout, self.objective.advantages(episodes, rollout.prompts), logp)

    def _baseline(self, episodes: Episodes) -> Tensor:
        scores = episodes.rewards.sum(1).view(-1, self.options.group_size)
        return rl.group_relative(scores, by_spread=self.options.form == "paper").view(-1, 1) * episodes.mask

    def full_loss(
        self, losses: Tensor, outputs: lm.Outputs, rows: list[int], rollout: Rollout, among: list[int]
    ) -> Tensor:
        losses = losses + self.kl.beta * rl.kl_estimate(outputs.logp, rollout.ref_logp[rows], "k3")
        if self.options.form == "paper":  # from a mean over tokens to a mean over replies of each one's mean
            lengths = rollout.mask.sum(1, keepdim=True).float()
            return losses * lengths[among].mean() / lengths[rows]
        return losses
