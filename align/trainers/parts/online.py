"""What a trainer that learns from its own replies needs: prompts, policy, reference, rewards and held-out judging."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align import data, lm, rl
from align.evaluation import Contest
from align.evaluation.policies import Judged
from align.objectives import Objective
from align.options.training import Online, kl_per_token
from align.records import Metrics
from align.rewards import load_judges
from align.seeds import generator, seeded_torch
from align.trainers.parts.rollouts import Collector, Rollout
from align.trainers.parts.trainer import Trainer

# From a micro-batch's outputs, its rows, their old log-probabilities or values, and the rows of its whole minibatch.
Loss = Callable[[lm.Outputs, list[int], Tensor, list[int]], Tensor]


class OnlineTrainer(Trainer):
    options: Online

    def __init__(self, options: Online, objective: Objective) -> None:
        super().__init__(options)
        self.objective, ledger = objective, self.ledger
        self.set_steps(options.steps, 10)
        self.renderer = data.Renderer(self.pretrained, options)
        training, held_out = (
            data.prompts(data.distinct(examples, ledger), self.renderer, options, ledger, training=True)
            for examples in data.split(options, "prompts", ledger)
        )
        data.require(training, options.data, ledger)
        self.picking, self.held_out = data.divide(held_out)

        with seeded_torch(options.seed, self.hardware.device):  # one stream for the new weights of every role
            self.policy = lm.load_policy(self.pretrained, self.hardware, trainable=True, rank=options.lora_rank)
            self.policy.temperature = options.temperature
            self.reference = lm.reference_for(self.policy)
            examples = [prompt.example for prompt in training + held_out]
            shared = self.policy.trunk if options.lora_rank else None
            self.judges = load_judges(options, self.hardware, examples, objective.functions, shared)
            self.reward = self.judges["reward"]
            scorers = [scorer.model for judge in self.judges.values() for scorer in judge.scorers]
            lm.place([self.policy, self.reference, *scorers, *self.other_roles()])
        self.optimiser = self.make_optimiser(self.policy)

        self.collector = Collector(self.policy, self.reference, self.renderer, self.reward, training, options)
        self.calibration = self.collector.calibrate()
        if self.picking:  # a whole standard deviation down, so that noise in judging cannot throw a run away
            self.floor = statistics.fmean(self.calibration[1]) - 1
        self.kl = rl.KLCoefficient(options.beta, options.kl_target)
        self._start: Judged | None = None  # the starting model on the prompts that pick the best step

        chat = any(self.renderer.template.is_chat(prompt.example) for prompt in training)
        self.facts: Metrics = {"prompts": len(training), "chat": chat, "left_out": ledger.counts()}
        self.inputs = {f"--{name} on the hub": judge.revision for name, judge in self.judges.items()}
        self.inputs["--model on the hub"] = self.pretrained.revision
        self.inputs["the data as tokens"] = data.checksum(prompt.ids for prompt in training)

    def other_roles(self) -> list[lm.Model]:
        """Make any model that the algorithm needs besides policy, reference and rewards."""
        return []

    def full_loss(
        self, losses: Tensor, outputs: lm.Outputs, rows: list[int], rollout: Rollout, among: list[int]
    ) -> Tensor:
        """From the policy loss of some `rows` of a minibatch to what is minimised."""
        return losses

    def improve(self, rollout: Rollout, advantages: Tensor, logp: Tensor | None) -> Metrics:
        """Update the policy and end the step: adapt β, and hold the run to its KL budget."""

        def loss(outputs: lm.Outputs, rows: list[int], old: Tensor, among: list[int]) -> Tensor:
            inputs = outputs.logp, old, rollout.ref_logp[rows], outputs.entropy, advantages[rows], outputs.mask
            return self.full_loss(self.objective.loss(*inputs), outputs, rows, rollout, among)

        wanted: lm.Wanted = "logp and entropy" if self.objective.needs_entropy else "logp"
        logp, updates = self.fit(self.optimiser, rollout, wanted, loss, logp)
        last = self._minibatches(len(logp))[len(updates) - 1]
        metrics = rollout.metrics(logp, advantages) | {
            "loss": statistics.fmean(update.loss for update in updates),
            "update_kl": _moved(logp[last], updates[-1].outputs),
            "updates": sum(update.outcome == "applied" for update in updates),
            "rejected": sum(update.outcome == "not finite" for update in updates),
            "beta": self.kl.beta,
            "learning_rate": self.rate,
        }
        self.kl.observe(metrics["kl"])
        self.done += 1
        if reason := self._reason_to_stop(metrics["kl"], metrics["length"]):
            metrics["stopped"] = reason
            self.steps = self.done  # which ends a user's own loop too
        return metrics

    def _reason_to_stop(self, kl: float, length: float) -> str | None:
        """Name the KL budget that a rollout has passed, if any, and say how to go on."""
        budgets = [
            ("--kl-budget", self.options.kl_budget, kl),
            ("--token-kl-budget", self.options.token_kl_budget, kl_per_token(kl, length)),
        ]
        for option, budget, spent in budgets:
            if budget is not None and spent > budget:
                return f"the KL passed {option} {budget:g} (to go on, run it again with a higher one, or none)"
        return None

    def fit(
        self, optimiser: lm.Optimiser, rollout: Rollout, wanted: lm.Wanted, loss: Loss, old: Tensor | None = None
    ) -> tuple[Tensor, list[lm.Update]]:
        """Every epoch's updates. Returns also the log-probabilities or values from before them.

        Where those are not given as `old`, the first training pass finds its own, which saves a pass.
        """
        name, width, known = wanted.split()[0], rollout.mask.shape[1], old is not None
        minibatches, updates = self._minibatches(len(rollout.mask)), list[lm.Update]()
        before = torch.zeros_like(rollout.ref_logp) if old is None else old
        if not known and (others := sorted(set(range(len(before))) - set(minibatches[0]))):
            before[others] = getattr(lm.infer(optimiser.model, rollout.groups(others), wanted, width), name)

        def losses(minibatch: list[int], outputs: lm.Outputs, part: slice) -> Tensor:
            rows = minibatch[part]
            return loss(outputs, rows, before[rows] if known or updates else getattr(outputs, name).detach(), minibatch)

        def near(minibatch: list[int], outputs: lm.Outputs) -> bool:
            """Clipping sets no bound on how far a policy moves."""
            return not (updates and name == "logp" and _moved(before[minibatch], outputs) > self.options.max_update_kl)

        optimiser.set_rate(self.rate)
        for rows in minibatches:
            update = lm.update(
                optimiser, rollout.groups(rows), wanted, partial(losses, rows), None, width, partial(near, rows)
            )
            if not (known or updates):
                before[rows] = getattr(update.outputs, name)
            updates.append(update)
            if update.outcome == "called off":
                break
        return before, updates

    def _minibatches(self, replies: int) -> list[list[int]]:
        """The rows of every update, epoch after epoch."""
        random, count = generator(self.options.seed, "minibatches", self.done), min(self.options.minibatches, replies)
        epochs = [np.array_split(random.permutation(replies), count) for _ in range(self.options.epochs)]
        return [sorted(rows.tolist()) for epoch in epochs for rows in epoch]

    def _contest(self, prompts: Sequence[data.Prompt], size: int, purpose: str) -> Contest:
        key = self.options.seed, purpose, 0
        return Contest(self.reference, self.renderer, self.judges, prompts, size, self.options.max_new_tokens, key)

    def validate(self) -> Metrics:
        """The score is what training maximises, at the starting β, so that steps under other βs compare."""
        if not self.picking:
            return {}
        contest = self._contest(self.picking, math.ceil(self.options.eval_size / 2), "selection")
        now = contest.play(self.policy)
        kl = contest.kl(self.policy, now.replies)
        net = (
            statistics.fmean(self.collector.scores(now.replies, now.scores["reward"].tolist())) - self.options.beta * kl
        )
        metrics: Metrics = {"score": net, "net_reward": net, "kl": kl} | {
            name: float(s.mean()) for name, s in now.scores.items()
        }
        if "judge" in self.judges:
            self._start = self._start or contest.play(self.reference)
            for name, scores in now.scores.items():
                gains = scores - self._start.scores[name]
                metrics |= {
                    f"{name}_gain": float(gains.mean()),
                    f"{name}_error": rl.standard_error(gains, contest.clusters),
                }
        return metrics

    def evaluate(self) -> Metrics:
        if not self.held_out:
            return {}
        return self._contest(self.held_out, self.options.eval_size, "evaluation").compare(self.policy)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "beta": self.kl.beta,
            "calibration": (self.collector.centre, self.collector.scale),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = self.options.steps  # a stop may have cut them short
        super().load_state_dict(state)
        self.kl.beta, (self.collector.centre, self.collector.scale) = state["beta"], state["calibration"]


def _moved(old: Tensor, outputs: lm.Outputs) -> float:
    """Nats a token."""
    return float(rl.masked_mean(rl.kl_estimate(old, outputs.logp, "k3"), outputs.mask))
