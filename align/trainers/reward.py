"""A Bradley-Terry reward model: σ(r_chosen - r_rejected) is trained to be the chance that chosen wins."""

import math
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch

from align import data, lm
from align.evaluation import PairBatch, judge_reward_model
from align.hardware import Hardware
from align.options import RewardOptions
from align.pretrained import Pretrained
from align.records import Metrics
from align.seeds import seeded_torch
from align.trainers.trainer import Trainer


class RewardTrainer(Trainer):
    def __init__(self, options: RewardOptions) -> None:
        self.options = options
        hardware, pretrained = Hardware.of(options), Pretrained.find(options.model, options.trust_remote_code)
        self.renderer = data.Renderer(pretrained, options, for_scorer=True)

        ledger = data.Ledger(options.skip_bad_rows)
        training, held_out = data.split(options, "preferences", ledger)
        self.training = data.comparisons(training, self.renderer, options.max_length, ledger)
        picking, reporting = data.divide(data.comparisons(held_out, self.renderer, options.max_length, ledger))
        self.picking, self.held_out = picking[: math.ceil(options.eval_size / 4)], reporting[: options.eval_size]
        data.require(self.training, options.data, ledger)
        self.stream = data.Stream(
            [len(c.preferences) for c in self.training], options.batch_size, options.seed, options.shuffle
        )
        super().__init__(options, options.steps or math.ceil(self.stream.parts / options.batch_size), 50)
        ids = (ids for c in self.training for ids in (c.group.prompt, *(reply.ids for reply in c.group.replies)))
        self.inputs = {"--model on the hub": pretrained.revision, "the data as tokens": data.checksum(ids)}
        self.facts: Metrics = {"pairs": self.stream.parts, "left_out": ledger.counts()}

        with seeded_torch(options.seed):
            self.model = lm.load_scorer(pretrained, hardware, trainable=True)
        self.optimiser = lm.Optimiser(self.model, hardware.dtype, options.max_grad_norm)

    def step(self) -> Metrics:
        batch = self._next_batch()
        scores = torch.zeros(sum(len(group.replies) for group in batch.groups), device=self.model.device)

        def loss(outputs: lm.Outputs, rows: slice) -> torch.Tensor:
            scores[rows] = outputs.scores[:, 0].detach()
            return batch.losses(outputs.scores[:, 0], rows)

        self.optimiser.set_rate(rate := self.rate)
        update = lm.update(self.optimiser, batch.groups, "scores", loss, count=len(batch.label))
        self.done += 1
        return {
            "loss": update.loss,
            "accuracy": batch.accuracy(scores),
            "grad_norm": update.grad_norm,
            "learning_rate": rate,
            "rejected": int(update.outcome != "applied"),
        }

    def _next_batch(self) -> PairBatch:
        comparisons = []
        for item, parts in groupby(self.stream.batch(self.done), key=lambda pair: pair[0]):
            whole = self.training[item]
            comparisons.append(replace(whole, preferences=tuple(whole.preferences[part] for _, part in parts)))
        return PairBatch.of(comparisons, self.model.device)

    def validate(self) -> Metrics:
        if not self.picking:
            return {}
        found = self._judge(self.picking)
        return {"score": -found["loss"], "loss": found["loss"], "accuracy": found["accuracy"]}

    def evaluate(self) -> Metrics:
        return self._judge(self.held_out) if self.held_out else {}

    def _judge(self, comparisons: list[data.Comparison]) -> Metrics:
        return judge_reward_model(lambda groups: lm.infer(self.model, groups, "scores").scores[:, 0], comparisons)

    def export(self, folder: Path) -> None:
        lm.save(self.optimiser, folder, pad_token_id=self.renderer.save(folder))
