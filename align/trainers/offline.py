"""What the trainers that learn from a fixed file share: its examples, their order, and the loss on pairs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from torch import Tensor

from align import data, lm
from align.data.layouts.layout import RequiredContent
from align.evaluation import PairBatch, judge_reward_model
from align.objectives import PairObjective
from align.options.training import Offline, PreferenceOptions
from align.records import Example, Group, Metrics
from align.trainers.base import Trainer


class OfflineTrainer(Trainer):
    def read(
        self, options: Offline, need: RequiredContent, prepare: Callable[[Sequence[Example]], list[data.Comparison]]
    ) -> None:
        self.training, held_out = map(prepare, data.read_splits(options, need, self.skipped))
        data.require_rows(self.training, options.data, self.skipped)
        validation, reporting = data.split_held_out(held_out)
        self.validation, self.held_out = validation[: math.ceil(options.eval_size / 4)], reporting[: options.eval_size]
        sizes = [len(each.preferences) or 1 for each in self.training]
        self.stream = data.BatchSampler(sizes, options.batch_size, options.seed, options.shuffle)
        self.set_steps(options.steps or math.ceil(self.stream.parts / options.batch_size), 50)
        ids = (ids for c in self.training for ids in (c.group.prompt, *(reply.ids for reply in c.group.replies)))
        self.inputs = {"--model on the hub": self.pretrained.revision, "the data as tokens": data.checksum(ids)}
        counted = "pairs" if need == "preferences" else "examples"
        self.facts: Metrics = {counted: self.stream.parts, "left_out": self.skipped.counts()}

    def close_step(self, update: lm.Update) -> Metrics:
        metrics = {"loss": update.loss, "grad_norm": update.grad_norm, "learning_rate": self.rate}
        self.done += 1
        return metrics | {"rejected": int(update.outcome != "applied")}


class PairTrainer(OfflineTrainer, ABC):
    """Trains a model so that the better reply of each pair gets the higher score."""

    wanted: lm.Wanted

    def __init__(self, options: PreferenceOptions) -> None:
        self.objective = PairObjective(options)
        super().__init__(options)
        self.renderer = data.Renderer(self.pretrained, self.options, for_scorer=self.wanted == "scores")
        self.read(
            options, "preferences", lambda rows: data.comparisons(rows, self.renderer, options.max_length, self.skipped)
        )

    @abstractmethod
    def scoring(self, groups: Sequence[Group]) -> Callable[[lm.Outputs, slice], Tensor]:
        """The function from the outputs for some rows of these groups' replies to their scores."""

    def step(self) -> Metrics:
        batch = self._next_batch()
        scores = self.scoring(batch.groups)

        def loss(outputs: lm.Outputs, rows: slice) -> Tensor:
            return batch.losses(self.objective, scores(outputs, rows), rows)

        self.optimiser.set_rate(self.rate)
        update = lm.update(self.optimiser, batch.groups, self.wanted, loss, comparisons=len(batch.label))
        return self.close_step(update) | {"accuracy": batch.accuracy(scores(update.outputs, slice(None)))}

    def _next_batch(self) -> PairBatch:
        comparisons = []
        for item, parts in groupby(self.stream.batch(self.done), key=lambda pair: pair[0]):
            whole = self.training[item]
            comparisons.append(replace(whole, preferences=tuple(whole.preferences[part] for _, part in parts)))
        groups = PairBatch.of(comparisons, self.hardware.device).groups
        order = lm.tight_order(self.optimiser.model, groups, keeps_logits=self.wanted == "logp")
        return PairBatch.of([comparisons[index] for index in order], self.hardware.device)

    def validate(self) -> Metrics:
        if not self.validation:
            return {}
        found = self._judge(self.validation)
        return {"score": -found["loss"]} | {name: found[name] for name in ("loss", "loss_error", "accuracy")}

    def evaluate(self) -> Metrics:
        return self._judge(self.held_out) if self.held_out else {}

    def _judge(self, comparisons: list[data.Comparison]) -> Metrics:
        def score(groups: list[Group]) -> Tensor:
            return self.scoring(groups)(lm.infer(self.optimiser.model, groups, self.wanted), slice(None))

        return judge_reward_model(score, comparisons, self.objective)
