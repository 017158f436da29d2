"""A Bradley-Terry reward model: σ(r_chosen - r_rejected) is trained to be the chance that chosen wins."""

import math
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from align import data, lm, rl
from align.evaluation import PairBatch, judge_reward_model
from align.hardware import Hardware
from align.options import RewardOptions
from align.pretrained import Pretrained
from align.records import Metrics
from align.seeds import seeded_torch

WARM_UP = 0.05


class RewardTrainer:
    def __init__(self, options: RewardOptions) -> None:
        self.options, self.done = options, 0
        hardware, pretrained = Hardware.of(options), Pretrained.find(options.model)
        self.renderer = data.Renderer(pretrained, options, for_scorer=True)

        ledger = data.Ledger(options.skip_bad_rows)
        training, held_out = data.split(options, "preferences", ledger)
        self.training = data.comparisons(training, self.renderer, options.max_length, ledger)
        self.held_out = data.comparisons(held_out, self.renderer, options.max_length, ledger)[: options.eval_size]
        data.require(self.training, options.data, ledger)
        self.stream = data.Stream(
            [len(c.preferences) for c in self.training], options.batch_size, options.seed, options.shuffle
        )
        self.steps = options.steps or math.ceil(self.stream.parts / options.batch_size)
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

        self.optimiser.set_rate(self.options.learning_rate * rl.linear_decay(self.done, self.steps, WARM_UP))
        update = lm.update(self.optimiser, batch.groups, "scores", loss, count=len(batch.label))
        self.done += 1
        return {
            "loss": update.loss,
            "accuracy": batch.accuracy(scores),
            "grad_norm": update.grad_norm,
            "rejected": int(update.outcome != "applied"),
        }

    def _next_batch(self) -> PairBatch:
        comparisons = []
        for item, parts in groupby(self.stream.batch(self.done), key=lambda pair: pair[0]):
            whole = self.training[item]
            comparisons.append(data.Comparison(whole.group, tuple(whole.preferences[part] for _, part in parts)))
        return PairBatch.of(comparisons, self.model.device)

    def evaluate(self) -> Metrics:
        return judge_reward_model(self.model, self.held_out) if self.held_out else {}

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "model": self.optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.optimiser.load_state_dict(state["model"])

    def export(self, folder: Path) -> None:
        lm.save(self.optimiser, folder, pad_token_id=self.renderer.save(folder))
