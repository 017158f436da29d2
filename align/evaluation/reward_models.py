"""How well a reward model orders held-out pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from align import lm, rl
from align.data import Comparison
from align.records import Group, Metrics
from align.terminal import progress

CHUNK = 32  # comparisons between reports of progress


@dataclass(frozen=True)
class PairBatch:
    """Groups, and for each pair its two rows among all their replies."""

    groups: list[Group]
    chosen: Tensor
    rejected: Tensor
    label: Tensor
    margin: Tensor

    @classmethod
    def of(cls, comparisons: Sequence[Comparison], device: torch.device) -> "PairBatch":
        groups, pairs, rows = [], [], 0
        for comparison in comparisons:
            used = sorted({side for preference in comparison.preferences for side in preference[:2]})
            row = {side: rows + place for place, side in enumerate(used)}
            groups.append(replace(comparison.group, replies=tuple(comparison.group.replies[side] for side in used)))
            pairs += [
                (row[p.chosen], row[p.rejected], float(p.probability), float(p.margin)) for p in comparison.preferences
            ]
            rows += len(used)
        return cls(groups, *(torch.tensor(column, device=device) for column in zip(*pairs, strict=True)))

    def losses(self, scores: Tensor, rows: slice) -> Tensor:
        """Bradley-Terry's loss on the pairs within `rows`, whose scores these are."""
        inside = (self.chosen >= rows.start) & (self.chosen < rows.stop)
        chosen, rejected = (scores[side[inside] - rows.start] for side in (self.chosen, self.rejected))
        return rl.bradley_terry(chosen, rejected, self.label[inside], self.margin[inside])

    def accuracy(self, scores: Tensor) -> float | None:
        """The share of pairs with a winner that the scores put in order. Equal scores count a half."""
        agreement = ((scores[self.chosen] - scores[self.rejected]).sign() * (self.label - 0.5).sign())[
            self.label != 0.5
        ]
        return float((agreement.mean() + 1) / 2) if len(agreement) else None


def judge_reward_model(model: lm.Model, comparisons: Sequence[Comparison]) -> Metrics:
    batch, parts = PairBatch.of(comparisons, model.device), []
    with progress("evaluate", len(batch.groups), transient=True) as advance:
        for start in range(0, len(batch.groups), CHUNK):
            parts.append(lm.infer(model, batch.groups[start : start + CHUNK], "scores").scores[:, 0])
            advance(min(start + CHUNK, len(batch.groups)), "")
    scores = torch.cat(parts)
    lengths = torch.tensor([len(reply.ids) for group in batch.groups for reply in group.replies], device=model.device)
    return {
        "accuracy": batch.accuracy(scores),
        "longer_reply_accuracy": batch.accuracy(lengths),
        "loss": float(batch.losses(scores, slice(0, len(scores))).mean()),
        "pairs": len(batch.label),
    }
