"""Token-level PPO with an actor, a critic and a frozen reference (Schulman et al. 2017; Ziegler et al. 2019).

Actor and critic share no weights, so each has its own optimiser, and the critic takes all its updates first. Its first
training pass then doubles as the pass that finds those replies' old values.
"""

import statistics
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align import lm, rl
from align.objectives import Episodes, Objective
from align.options import PPOOptions
from align.records import Group, Metrics
from align.rewards import ModelReward
from align.seeds import generator
from align.trainers.online import OnlineTrainer
from align.trainers.rollouts import Rollout


class PPOTrainer(OnlineTrainer):
    def __init__(self, options: PPOOptions) -> None:
        self.objective = Objective(options)
        super().__init__(options, self.objective.functions)
        self.critic = self._make_critic()
        self.critic_optimiser = lm.Optimiser(self.critic, self.hardware.dtype, options.max_grad_norm)
        self._centre_critic(*self.calibration)

    def _make_critic(self) -> lm.Model:
        """From the reward model where that reads the policy's tokens, since it already knows what a good reply is."""
        reward = self.reward
        if (
            isinstance(reward, ModelReward)
            and reward.model.head is not None
            and reward.model.head.out_features == 1
            and reward.renderer.context >= self.renderer.context
            and reward.model.config.vocab_size >= self.policy.config.vocab_size
            and reward.renderer.same_tokens(self.renderer)
        ):
            return reward.model.as_critic(self.collector.scale)
        return self.policy.as_critic()

    @torch.no_grad()
    def _centre_critic(self, groups: list[Group], scores: list[float]) -> None:
        """Make its mean value the mean score.

        A reward model has only ever scored whole replies, and may rate all unfinished ones far lower. To GAE, stopping
        would then look good wherever it came.
        """
        outputs, head = lm.infer(self.critic, groups, "values"), self.critic.head
        assert head is not None
        head.bias.add_(rl.masked_mean(outputs.values.new_tensor(scores)[:, None] - outputs.values, outputs.mask))

    def step(self) -> Metrics:
        options = self.options
        for optimiser in (self.optimiser, self.critic_optimiser):
            optimiser.set_rate(self.rate)
        rollout = self.collector.collect(self.done)
        kl = rl.kl_estimate(rollout.logp, rollout.ref_logp)
        rewards = rl.kl_shaped_rewards(rollout.scores, kl, rollout.mask, self.kl.beta)
        minibatches = self._minibatches(len(rewards))
        values, critic_updates = self._train_critic(rollout, rewards, minibatches)
        episodes = Episodes.of_replies(rewards, values, rollout.mask)
        _, returns = episodes.gae(options.gamma, options.lam)
        advantages = self.objective.advantages(episodes, torch.arange(len(kl), device=kl.device) // options.group_size)
        actor_updates, moved = self._train_actor(rollout, advantages, minibatches)
        return self.close_step(rollout, kl, advantages) | {
            "loss": statistics.fmean(update.loss for update in actor_updates),
            "value_loss": statistics.fmean(update.loss for update in critic_updates),
            "explained_variance": float(rl.explained_variance(values[rollout.mask], returns[rollout.mask])),
            "update_kl": moved,
            "updates": sum(update.outcome == "applied" for update in actor_updates),
            "rejected": sum(update.outcome == "not finite" for update in actor_updates + critic_updates),
        }

    def _minibatches(self, replies: int) -> list[list[int]]:
        """The rows of every update, epoch after epoch."""
        random, count = generator(self.options.seed, "minibatches", self.done), min(self.options.minibatches, replies)
        epochs = [np.array_split(random.permutation(replies), count) for _ in range(self.options.epochs)]
        return [sorted(rows.tolist()) for epoch in epochs for rows in epoch]

    def _train_critic(
        self, rollout: Rollout, rewards: Tensor, minibatches: list[list[int]]
    ) -> tuple[Tensor, list[lm.Update]]:
        """Returns the values from before any update."""
        old, width = torch.zeros_like(rewards), rewards.shape[1]
        updates: list[lm.Update] = []
        if others := sorted(set(range(len(old))) - set(minibatches[0])):
            old[others] = lm.infer(self.critic, rollout.groups(others), "values", width).values

        def loss(minibatch: list[int], outputs: lm.Outputs, part: slice) -> Tensor:
            options, rows = self.options, minibatch[part]
            if not updates:
                old[rows] = outputs.values.detach()
            _, returns = Episodes.of_replies(rewards[rows], old[rows], outputs.mask).gae(options.gamma, options.lam)
            return options.value_coef * rl.value_loss(outputs.values, returns, old[rows], options.value_clip)

        for minibatch in minibatches:
            groups, losses = rollout.groups(minibatch), partial(loss, minibatch)
            updates.append(lm.update(self.critic_optimiser, groups, "values", losses, width=width))
        return old, updates

    def _train_actor(
        self, rollout: Rollout, advantages: Tensor, minibatches: list[list[int]]
    ) -> tuple[list[lm.Update], float]:
        """Returns also how far the policy had moved by its last pass, in nats a token: clipping sets no bound."""
        drift, updates = torch.zeros_like(advantages), list[lm.Update]()
        wanted: lm.Wanted = (
            "logp and entropy" if self.options.entropy_coef or self.objective.takes("entropy") else "logp"
        )

        def loss(minibatch: list[int], outputs: lm.Outputs, part: slice) -> Tensor:
            rows = minibatch[part]
            old, reference = rollout.logp[rows], rollout.ref_logp[rows]
            drift[rows] = rl.kl_estimate(old, outputs.logp.detach(), "k3")
            return self.objective.loss(outputs.logp, old, reference, outputs.entropy, advantages[rows], outputs.mask)

        def moved() -> float:
            return float(rl.masked_mean(drift[minibatch], rollout.mask[minibatch]))

        def near() -> bool:
            return not (updates and moved() > self.options.max_update_kl)

        for minibatch in minibatches:
            groups, losses = rollout.groups(minibatch), partial(loss, minibatch)
            updates.append(lm.update(self.optimiser, groups, wanted, losses, width=drift.shape[1], allowed=near))
            if updates[-1].outcome == "called off":
                break
        return updates, moved()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"critic": self.critic_optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.critic_optimiser.load_state_dict(state["critic"])
