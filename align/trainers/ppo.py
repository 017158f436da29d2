"""Token-level PPO with an actor, a critic and a frozen reference (Schulman et al. 2017; Ziegler et al. 2019).

An episode is a reply, and an action is one of the model's tokens. The actor is the policy, and the critic estimates
the return from each token on. They share no trained weights, so each has its own optimiser.
"""

import statistics
from typing import Any

import torch
from torch import Tensor

from align import lm, rl
from align.objectives import PolicyBatch
from align.options import PPOOptions
from align.records import Group, Metrics
from align.rewards.model import ModelReward
from align.rollouts.episodes import Rollout
from align.trainers.minibatches import Rows, infer_on, rows_outside, shuffled_minibatches, update_on
from align.trainers.online import OnlineTrainer


class PPOTrainer(OnlineTrainer):
    options: PPOOptions

    def step(self) -> Metrics:
        # 1. Sample replies from the policy, and score them.
        rollout = self.collect()
        mask = rollout.mask
        old_logp = rollout.replies.exact_logp(self.policy)  # in fp32 the sampler's own will do, which saves a pass

        # 2. Every token pays β times its KL from the reference model, and the last one earns the reply's score.
        # A reward function that scores token by token has its part of the score paid where it was earned.
        kl = rl.kl_estimate(old_logp, rollout.ref_logp)
        rewards = rollout.token_rewards + rl.kl_shaped_rewards(rollout.final_rewards, kl, mask, self.kl.beta)

        # 3. Fit the critic to the returns. This usually follows GAE, but GAE needs the critic's old values, and its
        # first training pass gives those without a pass of their own. With dropout off, the result is the same.
        old_values, critic_updates = self.update_critic(rollout, rewards)

        # 4. Estimate each token's advantage by GAE, and whiten them. A user's --advantage takes their place.
        episodes = rl.Episodes.of_replies(rewards, old_values, mask)
        advantages, returns = self.gae(episodes)
        advantages = self.objective.final_advantages(rl.whiten(advantages, mask), episodes, rollout.group_numbers)

        # 5. Update the actor on the clipped surrogate, for each minibatch of each epoch, up to --max-update-kl.
        actor = self.update_actor(rollout, old_logp, advantages, self.actor_loss)

        # 6. Adapt β to the KL that was seen, and report.
        metrics = self.finish_step(rollout, actor)
        metrics["value_loss"] = statistics.fmean(update.loss for update in critic_updates)
        metrics["explained_variance"] = float(rl.explained_variance(old_values[mask], returns[mask]))
        metrics["rejected"] += sum(update.outcome == "not finite" for update in critic_updates)
        return metrics

    def gae(self, episodes: rl.Episodes) -> tuple[Tensor, Tensor]:
        """Return the advantages A_t = Σ_k (γλ)^k δ_{t+k}, and the returns A_t + V(s_t) that the critic is fitted to."""
        return episodes.gae(self.options.gamma, self.options.lam)

    def actor_loss(self, batch: PolicyBatch) -> Tensor:
        """Return each token's -min(ρA, clip(ρ, 1 - ε, 1 + ε)A), where ρ = π / π_old."""
        surrogate = rl.clipped_surrogate(batch.logp - batch.old_logp, batch.advantages, self.options.clip)
        return self.objective.final_loss(surrogate, batch)  # a user's --loss replaces it; --entropy-coef adds a bonus

    def critic_loss(self, values: Tensor, old_values: Tensor, rewards: Tensor, mask: Tensor) -> Tensor:
        """Return each token's ½(V - return)², with V clipped about its old value. Returns come from the old values."""
        _, returns = self.gae(rl.Episodes.of_replies(rewards, old_values, mask))
        return rl.value_loss(values, returns, old_values, self.options.value_clip)

    def update_critic(self, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, list[lm.Update]]:
        """Update the critic for each minibatch of each epoch. Return its values from before that, and the updates."""
        # --value-coef scales the learning rate. As a weight on the loss, the critic's own Adam would cancel it.
        self.critic_optimiser.set_rate(self.options.value_coef * self.rate)
        first, *later = shuffled_minibatches(rollout, self.options, self.done)

        # The first minibatch's old values come from its training pass, so only the other rows need a pass for theirs.
        old_values = torch.zeros_like(rewards)
        if other_rows := rows_outside(rollout, first):
            old_values[other_rows] = infer_on(self.critic, rollout, other_rows, "values").values
        updates = [self._update_critic_once(rollout, first, rewards, old_values=None)]
        old_values[first] = updates[0].outputs.values

        if self.has_signal:  # until some reply has earned another reward than the rest, neither model is updated
            for minibatch in later:
                updates.append(self._update_critic_once(rollout, minibatch, rewards, old_values))
        return old_values, updates

    def _update_critic_once(
        self, rollout: Rollout, minibatch: Rows, rewards: Tensor, old_values: Tensor | None
    ) -> lm.Update:
        """Without `old_values`, the critic has not moved yet, so the values that it gives now are the old ones."""

        def loss(outputs: lm.Outputs, rows: Rows) -> Tensor:
            old = outputs.values.detach() if old_values is None else old_values[rows]
            return self.critic_loss(outputs.values, old, rewards[rows], outputs.mask)

        return update_on(self.critic_optimiser, rollout, minibatch, "values", loss, allowed=lambda _: self.has_signal)

    def make_other_models(self) -> list[lm.Model]:
        """Make the critic: from the reward model if possible, which knows what a good reply is, or from the policy."""
        scorer = self.reward.sole_scorer
        start = scorer.model if scorer is not None and self._can_be_critic(scorer) else self.policy
        self.critic = lm.critic_from(start, self.options.lora_rank)
        return [self.critic]

    def _can_be_critic(self, scorer: ModelReward) -> bool:
        """Return whether a reward model gives a single score, and can read any tokens that the policy writes."""
        return (
            scorer.model.head is not None
            and scorer.model.head.out_features == 1
            and scorer.renderer.context >= self.renderer.context
            and scorer.model.config.vocab_size >= self.policy.config.vocab_size
            and scorer.renderer.same_tokens(self.renderer)
        )

    def make_optimisers(self) -> None:
        super().make_optimisers()
        self.critic_optimiser = self.make_optimiser(self.critic)

    @torch.no_grad()
    def calibrate_other_models(self, groups: list[Group], scores: list[float]) -> None:
        """Put the critic in the scores' units, and make its mean value the mean score.

        A reward model has only ever scored whole replies, and may rate all unfinished ones far lower. To GAE, stopping
        would then look good wherever it came.
        """
        head = self.critic.head
        assert head is not None
        head.weight.div_(self.collector.scale)
        outputs = lm.infer(self.critic, groups, "values")
        errors = outputs.values.new_tensor(scores)[:, None] - outputs.values
        head.bias.add_(rl.masked_mean(errors, outputs.mask))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"critic": self.critic_optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.critic_optimiser.load_state_dict(state["critic"])
