"""The base of the trainers that learn from their own replies: it loads their data and models, and keeps their state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cached_property
from typing import Any

from torch import Tensor

from align import data, lm, rl
from align.evaluation import PolicyComparison
from align.objectives import Objective, PolicyBatch
from align.options.training import Online
from align.records import Group, Metrics
from align.rewards import load_judges
from align.rollouts.calibration import Calibration
from align.rollouts.collector import Collector
from align.rollouts.episodes import Rollout
from align.rollouts.metrics import rollout_metrics
from align.runs.checkpoints import will_resume
from align.system.seeds import seeded_torch
from align.trainers.actor import ActorLoop, ActorUpdate
from align.trainers.base import Trainer
from align.trainers.kl_budgets import exceeded_kl_budget
from align.trainers.minibatches import shuffled_minibatches
from align.trainers.validation import Validator


class OnlineTrainer(Trainer):
    """An algorithm's `step` calls `collect`, estimates advantages, and then calls `update_actor` and `finish_step`."""

    options: Online

    def __init__(self, options: Online) -> None:
        self.objective = Objective(options)  # first, so that a mistake in a user's function is found at once
        super().__init__(options)
        self.set_steps(options.steps, 10)
        self.renderer = data.Renderer(self.pretrained, self.options)
        training, held_out = self._read_prompts()
        self.validation, self.held_out = data.split_held_out(held_out)
        longest_prompt = max(len(prompt.ids) for prompt in training + held_out)
        self.hardware = self.planner.plan(longest=longest_prompt + options.max_new_tokens)
        self._load_models(training + held_out)
        self.make_optimisers()

        self.collector = Collector(self.policy, self.reference, self.renderer, self.reward, training, options)
        self.kl = rl.KLCoefficient(options.beta, options.kl_target)
        self._calibrated = False
        if not will_resume(options):  # now, so that a broken reward is refused before anything is written
            self._calibrate()

        chat = any(self.renderer.template.is_chat(prompt.example) for prompt in training)
        self.facts: Metrics = {"prompts": len(training), "chat": chat, "left_out": self.skipped.counts()}
        self.inputs = {f"--{name} on the hub": judge.revision for name, judge in self.judges.items()}
        self.inputs["--model on the hub"] = self.pretrained.revision
        self.inputs["the data as tokens"] = data.checksum(prompt.ids for prompt in training)

    def _read_prompts(self) -> tuple[list[data.Prompt], list[data.Prompt]]:
        """Return the training prompts and the held-out ones."""
        options, skipped = self.options, self.skipped
        training, held_out = (
            data.prompts(data.distinct_prompts(examples, skipped), self.renderer, options, skipped, training=True)
            for examples in data.read_splits(options, "prompts", skipped)
        )
        data.require_rows(training, options.data, skipped)
        return training, held_out

    def _load_models(self, prompts: Sequence[data.Prompt]) -> None:
        options = self.options
        with seeded_torch(options.seed, self.hardware.device):  # one stream for the new weights of every model
            self.policy = lm.load_policy(self.pretrained, self.hardware, trainable=True, rank=options.lora_rank)
            self.policy.temperature = options.temperature
            self.reference = lm.reference_for(self.policy)
            examples = [prompt.example for prompt in prompts]
            shared_trunk = self.policy.trunk if options.lora_rank else None
            self.judges = load_judges(options, self.hardware, examples, self.objective.functions, shared_trunk)
            self.reward = self.judges["reward"]
            scorers = [scorer.model for judge in self.judges.values() for scorer in judge.scorers]
            lm.place([self.policy, self.reference, *scorers, *self.make_other_models()])

    def make_other_models(self) -> list[lm.Model]:
        """Make any model that the algorithm needs besides policy, reference and rewards."""
        return []

    def make_optimisers(self) -> None:
        self.optimiser = self.make_optimiser(self.policy)

    def calibrate_other_models(self, groups: list[Group], scores: list[float]) -> None:
        """Fit those other models to the scores of some of the starting model's replies, before training begins."""

    def _calibrate(self) -> None:
        """Find the scores' units, unless they have been found already or loaded from a checkpoint."""
        if not self._calibrated:
            groups, scores = self.collector.calibrate()
            self.calibrate_other_models(groups, scores)
            self._calibrated = True

    def collect(self) -> Rollout:
        """Sample this step's replies, score them, and find their log-probabilities under the reference model."""
        self._calibrate()
        return self.collector.collect(self.done)

    @property
    def has_signal(self) -> bool:
        """Whether there is anything to learn from. If not, a gradient is rounding error, which Adam would scale up."""
        return self.collector.calibration.has_scale or bool(self.objective.functions or self.options.entropy_coef)

    def update_actor(
        self,
        rollout: Rollout,
        old_logp: Tensor | None,
        advantages: Tensor,
        loss: Callable[[PolicyBatch], Tensor],
        weigh_replies_equally: bool = False,
    ) -> ActorUpdate:
        """Take an optimiser step on `loss` for each minibatch of each epoch, within `--max-update-kl`."""
        self.optimiser.set_rate(self.rate)
        loop = ActorLoop(
            self.optimiser,
            rollout,
            advantages,
            loss,
            needs_entropy=self.objective.needs_entropy,
            max_update_kl=self.options.max_update_kl or math.inf,
            has_signal=self.has_signal,
            weigh_replies_equally=weigh_replies_equally,
        )
        return loop.run(shuffled_minibatches(rollout, self.options, self.done), old_logp)

    def finish_step(self, rollout: Rollout, actor: ActorUpdate) -> Metrics:
        """Adapt β, hold the run to its KL budgets, and return the step's metrics."""
        metrics = rollout_metrics(rollout, actor.old_logp, actor.advantages) | actor.metrics
        metrics |= {"beta": self.kl.beta, "learning_rate": self.rate}
        self.kl.observe(metrics["kl"])
        self.done += 1
        if reason := exceeded_kl_budget(self.options, metrics["kl"], metrics["length"]):
            metrics["stopped"] = reason
            self.steps = self.done  # which ends a user's own loop too
        return metrics

    def validate(self) -> Metrics:
        return self._validator.validate(self.policy) if self._can_validate() else {}

    def validate_start(self) -> Metrics:
        self._calibrate()
        return self._validator.validate_start() if self.validation else {}

    @cached_property
    def floor(self) -> float:  # type: ignore[override]
        """The validation score under which a step is surely far worse than the start."""
        return self._validator.floor() if self._can_validate() else -math.inf

    def _can_validate(self) -> bool:
        """Steps are compared by their scores, which mean nothing until the reward has a scale."""
        self._calibrate()
        return bool(self.validation) and self.collector.calibration.has_scale

    @cached_property
    def _validator(self) -> Validator:
        comparison = self._comparison(self.validation, math.ceil(self.options.eval_size / 2), "selection")
        return Validator(comparison, self.collector, self.options.beta)

    def evaluate(self) -> Metrics:
        if not self.held_out:
            return {}
        return self._comparison(self.held_out, self.options.eval_size, "evaluation").compare(self.policy)

    def conclude(self) -> Metrics:
        return self.evaluate()

    def preview(self) -> list[Metrics]:
        """Return nothing, since every step's metrics carry some of its replies."""
        return []

    def _comparison(self, prompts: Sequence[data.Prompt], size: int, purpose: str) -> PolicyComparison:
        key = self.options.seed, purpose, 0
        return PolicyComparison(
            self.reference, self.renderer, self.judges, prompts, size, self.options.max_new_tokens, key
        )

    def state_dict(self) -> dict[str, Any]:
        self._calibrate()
        return super().state_dict() | {"beta": self.kl.beta, "calibration": astuple(self.collector.calibration)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = self.options.steps  # a stop may have cut them short
        super().load_state_dict(state)
        self.kl.beta = state["beta"]
        self.collector.calibration = Calibration(*state["calibration"])  # 0.1.0 stored no `lowest`, and had none
        self._calibrated = True
