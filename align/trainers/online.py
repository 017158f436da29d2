"""What a trainer that learns from its own replies needs: prompts, policy, reference, rewards and held-out judging."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align import data, lm, rl
from align.evaluation import PolicyComparison
from align.evaluation.policies import Judged
from align.objectives import Objective
from align.options.training import Online, kl_per_token
from align.records import Group, Metrics
from align.rewards import load_judges
from align.rollouts.calibration import Calibration
from align.rollouts.collector import Collector, Rollout
from align.system.seeds import generator, seeded_torch
from align.trainers import update_size as movement
from align.trainers.base import Trainer

# From a micro-batch's outputs, its rows, their old log-probabilities or values, and the rows of its whole minibatch.
Loss = Callable[[lm.Outputs, list[int], Tensor, list[int]], Tensor]

FLOOR_ERRORS = 3  # standard errors by which a step must be worse than the start, for that to be more than noise


class OnlineTrainer(Trainer):
    options: Online

    def __init__(self, options: Online, objective: Objective) -> None:
        super().__init__(options)
        self.objective, skipped = objective, self.skipped
        self.set_steps(options.steps, 10)
        self.renderer = data.Renderer(self.pretrained, self.options)
        training, held_out = (
            data.prompts(data.distinct_prompts(examples, skipped), self.renderer, options, skipped, training=True)
            for examples in data.read_splits(options, "prompts", skipped)
        )
        data.require_rows(training, options.data, skipped)
        self.validation, self.held_out = data.split_held_out(held_out)

        with seeded_torch(options.seed, self.hardware.device):  # one stream for the new weights of every role
            self.policy = lm.load_policy(self.pretrained, self.hardware, trainable=True, rank=options.lora_rank)
            self.policy.temperature = options.temperature
            self.reference = lm.reference_for(self.policy)
            examples = [prompt.example for prompt in training + held_out]
            shared = self.policy.trunk if options.lora_rank else None
            self.judges = load_judges(self.options, self.hardware, examples, objective.functions, shared)
            self.reward = self.judges["reward"]
            scorers = [scorer.model for judge in self.judges.values() for scorer in judge.scorers]
            lm.place([self.policy, self.reference, *scorers, *self.other_roles()])
        self.make_optimisers()

        self.collector = Collector(self.policy, self.reference, self.renderer, self.reward, training, options)
        self.kl = rl.KLCoefficient(options.beta, options.kl_target)
        self._max_update_kl = options.max_update_kl or math.inf
        self._calibrated = False
        resuming = (options.out / "checkpoints" / "last.pt").exists() and not options.restart
        if not resuming:  # now, so that a broken reward is refused before anything is written
            self._calibrate()

        chat = any(self.renderer.template.is_chat(prompt.example) for prompt in training)
        self.facts: Metrics = {"prompts": len(training), "chat": chat, "left_out": skipped.counts()}
        self.inputs = {f"--{name} on the hub": judge.revision for name, judge in self.judges.items()}
        self.inputs["--model on the hub"] = self.pretrained.revision
        self.inputs["the data as tokens"] = data.checksum(prompt.ids for prompt in training)

    def other_roles(self) -> list[lm.Model]:
        """Make any model that the algorithm needs besides policy, reference and rewards."""
        return []

    def make_optimisers(self) -> None:
        self.optimiser = self.make_optimiser(self.policy)

    def level_other_roles(self, groups: list[Group], scores: list[float]) -> None:
        """Fit those models to the scores of some of the starting model's replies, before training begins."""

    def _calibrate(self) -> None:
        """Find the scores' units, unless they have been found already or loaded from a checkpoint."""
        if not self._calibrated:
            self.calibration = self.collector.calibrate()
            self.level_other_roles(*self.calibration)
            self._calibrated = True

    def collect(self) -> Rollout:
        self._calibrate()
        return self.collector.collect(self.done)

    @property
    def has_signal(self) -> bool:
        """Whether there is anything to learn from. If not, a gradient is rounding error, which Adam would scale up."""
        return self.collector.calibration.has_scale or bool(self.objective.functions or self.options.entropy_coef)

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
        logp, updates = self.fit(self.optimiser, self.rate, rollout, wanted, loss, logp)
        applied = sum(update.outcome == "applied" for update in updates)
        moved, kept = 0.0, 1.0
        if applied and len(updates) == 1:  # there was no later update for --max-update-kl to call off
            moved, kept = movement.shorten(self.optimiser, rollout, logp, self._max_update_kl)
        elif applied:
            moved = movement.measure(self.policy, rollout, logp)
        metrics = rollout.metrics(logp, advantages) | {
            "loss": statistics.fmean(update.loss for update in updates),
            "update_kl": moved,
            "update_share": kept,
            "updates": applied,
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
        self,
        optimiser: lm.Optimiser,
        rate: float,
        rollout: Rollout,
        wanted: lm.Wanted,
        loss: Loss,
        old: Tensor | None = None,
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

        def allowed(minibatch: list[int], outputs: lm.Outputs) -> bool:
            if not self.has_signal:
                return False
            if name != "logp" or not updates:
                return True
            return movement.update_kl(before[minibatch], outputs) <= self._max_update_kl  # clipping is no bound

        optimiser.set_rate(rate)
        for rows in minibatches:
            update = lm.update(
                optimiser, rollout.groups(rows), wanted, partial(losses, rows), None, width, partial(allowed, rows)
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

    def _comparison(self, prompts: Sequence[data.Prompt], size: int, purpose: str) -> PolicyComparison:
        key = self.options.seed, purpose, 0
        return PolicyComparison(
            self.reference, self.renderer, self.judges, prompts, size, self.options.max_new_tokens, key
        )

    @cached_property
    def _selection(self) -> PolicyComparison:
        """The prompts and random draws on which every step, and the start, is judged to pick the best."""
        return self._comparison(self.validation, math.ceil(self.options.eval_size / 2), "selection")

    @cached_property
    def _start(self) -> Judged:
        return self._selection.play(self.reference)

    def _can_pick(self) -> bool:
        """Steps are compared by their scores, which mean nothing until the reward has a scale."""
        self._calibrate()
        return bool(self.validation) and self.collector.calibration.has_scale

    def _scores(self, judged: Judged) -> list[float]:
        return self.collector.scores(judged.replies, judged.scores["reward"].tolist())

    @cached_property
    def floor(self) -> float:  # type: ignore[override]
        """The score under which a step is surely far worse than the start.

        That is the start's own score, less a standard deviation of the reward, or more where so few replies are
        judged that noise could explain as much.
        """
        if not self._can_pick():
            return -math.inf
        scores = self._scores(self._start)
        spread = max(statistics.pstdev(scores), 1.0)  # a few scores may agree by chance
        error_of_difference = spread * math.sqrt(2 / len(scores))
        return statistics.fmean(scores) - max(1.0, FLOOR_ERRORS * error_of_difference)

    def validate(self) -> Metrics:
        """The score is what training maximises, at the starting β, so that steps under other βs compare."""
        if not self._can_pick():
            return {}
        comparison = self._selection
        now = comparison.play(self.policy)
        kl = comparison.kl(self.policy, now.replies)
        net = statistics.fmean(self._scores(now)) - self.options.beta * kl
        metrics: Metrics = {"score": net, "net_reward": net, "kl": kl} | {
            name: float(s.mean()) for name, s in now.scores.items()
        }
        if "judge" in self.judges:
            for name, scores in now.scores.items():
                if name not in self._start.scores:  # a reward that applied to none of the starting replies
                    continue
                gains = scores - self._start.scores[name]
                metrics |= {
                    f"{name}_gain": float(gains.mean()),
                    f"{name}_error": rl.standard_error(gains, comparison.clusters),
                }
        return metrics

    def evaluate(self) -> Metrics:
        if not self.held_out:
            return {}
        return self._comparison(self.held_out, self.options.eval_size, "evaluation").compare(self.policy)

    def state_dict(self) -> dict[str, Any]:
        self._calibrate()
        return super().state_dict() | {"beta": self.kl.beta, "calibration": astuple(self.collector.calibration)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = self.options.steps  # a stop may have cut them short
        super().load_state_dict(state)
        self.kl.beta = state["beta"]
        self.collector.calibration = Calibration(*state["calibration"])  # 0.1.0 stored no `lowest`, and had none
        self._calibrated = True
