"""Token-level PPO with an actor, a critic and a frozen reference (Schulman et al. 2017; Ziegler et al. 2019).

Actor and critic share no weights, so each has its own optimiser, and the critic takes all its updates first. Its first
training pass then doubles as the pass that finds those replies' old values.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align import data, lm, rl
from align.evaluation import compare_policies
from align.functions import refuse_unused
from align.hardware import Hardware
from align.objectives import Episodes, Objective
from align.options import PPOOptions
from align.pretrained import Pretrained
from align.records import Metrics
from align.rewards import ModelReward, load_reward
from align.seeds import generator
from align.trainers.rollouts import Collector, Rollout

WARM_UP = 0.05
LONGEST_PROMPT = 512  # tokens, without --max-length


class PPOTrainer:
    def __init__(self, options: PPOOptions) -> None:
        self.options, self.done, self.steps = options, 0, options.steps
        self.hardware, pretrained = Hardware.of(options), Pretrained.find(options.model)
        self.renderer, self.objective = data.Renderer(pretrained, options), Objective(options)

        ledger = data.Ledger(options.skip_bad_rows)
        training, self.held_out = (
            data.prompts(data.distinct(examples, ledger), self.renderer, options, ledger, LONGEST_PROMPT)
            for examples in data.split(options, "prompts", ledger)
        )
        data.require(training, options.data, ledger)
        self.reward = load_reward(options, self.hardware)
        refuse_unused(options.settings, [*self.objective.functions, *self.reward.functions])
        self.reward.check(prompt.example for prompt in training + self.held_out)

        self.policy = lm.load_policy(pretrained, self.hardware, trainable=True)
        self.policy.temperature = options.temperature
        self.reference = self.policy.frozen_copy(self.hardware.dtype)
        self.collector = Collector(self.policy, self.reference, self.renderer, self.reward, training, options)
        self.collector.calibrate()
        self.critic = self._make_critic()
        self.actor_optimiser, self.critic_optimiser = (
            lm.Optimiser(model, self.hardware.dtype, options.max_grad_norm) for model in (self.policy, self.critic)
        )
        self.kl = rl.KLCoefficient(options.beta, options.kl_target)
        self.facts: Metrics = {"prompts": len(training), "left_out": ledger.counts()}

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
            return reward.model.as_critic(self.collector.centre, self.collector.scale)
        return self.policy.as_critic()

    def step(self) -> Metrics:
        options = self.options
        for optimiser in (self.actor_optimiser, self.critic_optimiser):
            optimiser.set_rate(options.learning_rate * rl.linear_decay(self.done, self.steps, WARM_UP))
        rollout = self.collector.collect(self.done)
        kl = rl.kl_estimate(rollout.logp, rollout.ref_logp)
        rewards = rl.kl_shaped_rewards(rollout.scores, kl, rollout.mask, self.kl.beta)
        minibatches = self._minibatches(len(rewards))
        values, critic_updates = self._train_critic(rollout, rewards, minibatches)
        episodes = Episodes.of_replies(rewards, values, rollout.mask)
        _, returns = episodes.gae(options.gamma, options.lam)
        prompts = torch.arange(len(rewards), device=rewards.device) // options.group_size
        actor_updates, moved = self._train_actor(rollout, self.objective.advantages(episodes, prompts), minibatches)

        metrics = {
            "reward": statistics.fmean(rollout.raw_scores),
            "kl": float(kl.sum(1).mean()),
            "loss": statistics.fmean(update.loss for update in actor_updates),
            "value_loss": statistics.fmean(update.loss for update in critic_updates),
            "explained_variance": float(rl.explained_variance(values[rollout.mask], returns[rollout.mask])),
            "beta": self.kl.beta,
            "update_kl": moved,
            "updates": sum(update.outcome == "applied" for update in actor_updates),
            "rejected": sum(update.outcome == "not finite" for update in actor_updates + critic_updates),
        }
        self.kl.observe(metrics["kl"])
        self.done += 1
        return metrics | rollout.metrics()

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
            updates.append(lm.update(self.actor_optimiser, groups, wanted, losses, width=drift.shape[1], allowed=near))
            if updates[-1].outcome == "called off":
                break
        return updates, moved()

    def evaluate(self) -> Metrics:
        if not self.held_out:
            return {}
        return compare_policies(self.policy, self.reference, self.renderer, self.reward, self.held_out, self.options)

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self.done,
            "actor": self.actor_optimiser.state_dict(),
            "critic": self.critic_optimiser.state_dict(),
            "beta": self.kl.beta,
            "calibration": (self.collector.centre, self.collector.scale),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done, self.kl.beta = state["done"], state["beta"]
        self.collector.centre, self.collector.scale = state["calibration"]
        self.actor_optimiser.load_state_dict(state["actor"])
        self.critic_optimiser.load_state_dict(state["critic"])

    def export(self, folder: Path) -> None:
        self.renderer.save(folder)
        lm.save(self.actor_optimiser, folder)
