"""Token-level PPO with an actor, a critic and a frozen reference (Schulman et al. 2017; Ziegler et al. 2019).

Actor and critic share no trained weights, so each has its own optimiser, and the critic takes all its updates first.
Its first training pass then doubles as the pass that finds those replies' old values.
"""

import statistics
from typing import Any

import torch
from torch import Tensor

from align import lm, rl
from align.objectives import Episodes, Objective
from align.options import PPOOptions
from align.records import Group, Metrics
from align.rollouts.collector import Rollout
from align.trainers.online import OnlineTrainer


class PPOTrainer(OnlineTrainer):
    options: PPOOptions

    def __init__(self, options: PPOOptions) -> None:
        super().__init__(options, Objective(options))

    def step(self) -> Metrics:
        options, rollout = self.options, self.collect()
        logp = rollout.replies.exact_logp(self.policy)
        rewards = rollout.rewards(rl.kl_estimate(logp, rollout.ref_logp), self.kl.beta)
        values, updates = self._train_critic(rollout, rewards)
        episodes = Episodes.of_replies(rewards, values, rollout.mask)
        _, returns = episodes.gae(options.gamma, options.lam)
        metrics = self.improve(rollout, self.objective.advantages(episodes, rollout.prompts), logp)
        return metrics | {
            "value_loss": statistics.fmean(update.loss for update in updates),
            "explained_variance": float(rl.explained_variance(values[rollout.mask], returns[rollout.mask])),
            "rejected": metrics["rejected"] + sum(update.outcome == "not finite" for update in updates),
        }

    def _train_critic(self, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, list[lm.Update]]:
        """Returns the values from before any update."""
        options = self.options

        def loss(outputs: lm.Outputs, rows: list[int], old: Tensor, _: list[int]) -> Tensor:
            _advantages, returns = Episodes.of_replies(rewards[rows], old, outputs.mask).gae(options.gamma, options.lam)
            return rl.value_loss(outputs.values, returns, old, options.value_clip)

        rate = options.value_coef * self.rate  # as a weight on the loss, the critic's own Adam would cancel it
        return self.fit(self.critic_optimiser, rate, rollout, "values", loss)

    def other_roles(self) -> list[lm.Model]:
        """The critic starts from the reward model if that reads the policy's tokens: it knows what a good reply is."""
        scorer = self.reward.sole_scorer
        fits = (
            scorer is not None
            and scorer.model.head is not None
            and scorer.model.head.out_features == 1
            and scorer.renderer.context >= self.renderer.context
            and scorer.model.config.vocab_size >= self.policy.config.vocab_size
            and scorer.renderer.same_tokens(self.renderer)
        )
        self.critic = lm.critic_from(scorer.model if scorer and fits else self.policy, self.options.lora_rank)
        return [self.critic]

    def make_optimisers(self) -> None:
        super().make_optimisers()
        self.critic_optimiser = self.make_optimiser(self.critic)

    @torch.no_grad()
    def level_other_roles(self, groups: list[Group], scores: list[float]) -> None:
        """Put the critic in the scores' units, and make its mean value the mean score.

        A reward model has only ever scored whole replies, and may rate all unfinished ones far lower. To GAE, stopping
        would then look good wherever it came.
        """
        head = self.critic.head
        assert head is not None
        head.weight.div_(self.collector.scale)
        outputs = lm.infer(self.critic, groups, "values")
        head.bias.add_(rl.masked_mean(outputs.values.new_tensor(scores)[:, None] - outputs.values, outputs.mask))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"critic": self.critic_optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.critic_optimiser.load_state_dict(state["critic"])
