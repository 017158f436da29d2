"""Comparisons as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from align.data import Comparison
from align.objectives.preference import PairLoss, ScoredReplies
from align.records import Group, Preference


@dataclass(frozen=True)
class PairBatch:
    """Groups of replies, and the pairs among them. Each tensor has one number a pair."""

    groups: list[Group]
    chosen: Tensor  # the reply's row among the replies of all the groups
    rejected: Tensor
    label: Tensor  # the probability that chosen wins
    margin: Tensor

    @classmethod
    def of(cls, comparisons: Sequence[Comparison], device: torch.device) -> "PairBatch":
        """Keep only the replies that are in some pair."""
        groups: list[Group] = []
        pairs: list[Preference] = []
        first_row = 0
        for comparison in comparisons:
            used = sorted({index for pair in comparison.preferences for index in (pair.chosen, pair.rejected)})
            row_of = {index: first_row + place for place, index in enumerate(used)}
            groups.append(replace(comparison.group, replies=tuple(comparison.group.replies[index] for index in used)))
            for pair in comparison.preferences:
                pairs.append(pair._replace(chosen=row_of[pair.chosen], rejected=row_of[pair.rejected]))
            first_row += len(used)
        return cls(
            groups,
            chosen=torch.tensor([pair.chosen for pair in pairs], device=device),
            rejected=torch.tensor([pair.rejected for pair in pairs], device=device),
            label=torch.tensor([float(pair.probability) for pair in pairs], device=device),
            margin=torch.tensor([float(pair.margin) for pair in pairs], device=device),
        )

    @property
    def has_winner(self) -> Tensor:
        return self.label != 0.5

    def losses(self, loss: PairLoss, replies: ScoredReplies, first_row: int = 0) -> Tensor:
        """Return the loss on each pair among `replies`, which are those of whole groups from `first_row` on."""
        inside = (self.chosen >= first_row) & (self.chosen < first_row + len(replies.scores))
        chosen = replies[self.chosen[inside] - first_row]
        rejected = replies[self.rejected[inside] - first_row]
        return loss(chosen, rejected, self.label[inside], self.margin[inside])

    def score_gaps(self, scores: Tensor) -> Tensor:
        """Return each pair's winner's score less its loser's, or 0 where the label is a tie."""
        return (scores[self.chosen] - scores[self.rejected]) * (self.label - 0.5).sign()

    def accuracy(self, scores: Tensor) -> float | None:
        """Return the share of the pairs with a winner that the scores put in order. Equal scores count a half."""
        gaps = self.score_gaps(scores)[self.has_winner]
        return float((gaps.sign().mean() + 1) / 2) if len(gaps) else None


def reply_lengths(groups: Sequence[Group], device: torch.device) -> Tensor:
    """Return the number of tokens that count in each reply, as floats."""
    return torch.tensor([float(reply.trained_tokens) for group in groups for reply in group.replies], device=device)
