"""A rollout: the episodes of one training step, with their rewards.

An episode is one `Reply`: the model's tokens, perhaps with others' between them. Only the model's own tokens are
actions, so only they earn rewards, pay for KL and are trained. The episodes of one prompt are a group, and groups may
differ in size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from align import rl
from align.records import Group, Reply
from align.rewards import Scores
from align.rollouts.sampling import Replies


@dataclass(frozen=True)
class Rollout:
    """Each tensor has a row for each episode, group after group."""

    replies: Replies
    raw: Scores  # the rewards as they were given
    scores: Tensor  # [episodes]: each one's whole reward, centred, scaled and penalised
    token_rewards: Tensor  # [episodes, tokens]: the part of each score that is earned along the way
    ref_logp: Tensor  # [episodes, tokens]: log-probabilities under the reference model
    mask: Tensor  # [episodes, tokens]: the model's own tokens

    def __len__(self) -> int:
        return len(self.mask)

    @property
    def width(self) -> int:
        return self.mask.shape[1]

    @cached_property
    def group_numbers(self) -> Tensor:
        """[episodes]: the number of each episode's group."""
        return torch.tensor(self._group_of_row, device=self.mask.device)

    @property
    def ends(self) -> Tensor:
        """[episodes, tokens]: True at the model's last token in each episode."""
        return rl.last_steps(self.mask)

    @property
    def final_rewards(self) -> Tensor:
        """[episodes]: the part of each score that is earned at the episode's end."""
        return self.scores - self.token_rewards.sum(1)

    @property
    def rewards(self) -> Tensor:
        """[episodes, tokens]: each token's reward, with no KL penalty. A row adds up to its score."""
        return self.token_rewards + torch.where(self.ends, self.final_rewards[:, None], 0.0)

    def on_every_token(self, values: Tensor) -> Tensor:
        """Repeat each episode's value over the model's tokens in it."""
        return torch.where(self.mask, values[:, None], 0.0)

    def groups(self, rows: Sequence[int]) -> list[Group]:
        """Return the episodes in these rows, in order, under their prompts."""
        groups = self.replies.groups
        episodes = [reply for group in groups for reply in group.replies]
        return [
            replace(groups[number], replies=tuple(episodes[row] for row in members))
            for number, members in groupby(rows, key=lambda row: self._group_of_row[row])
        ]

    @cached_property
    def _group_of_row(self) -> list[int]:
        return [number for number, group in enumerate(self.replies.groups) for _ in group.replies]


def credit_own_tokens(rewards: Sequence[float], reply: Reply, width: int) -> list[float]:
    """Return a reply's token rewards, padded to `width`, with none left on a token that the model did not write.

    Such a reward goes to the model's latest token, which led to it, or to its first if none came before.
    """
    credited = [0.0] * width
    if reply.trained is None:
        credited[: len(rewards)] = rewards
    elif reply.trained_tokens:
        latest = next(place for place, own in enumerate(reply.trained) if own)
        for place, reward in enumerate(rewards):
            if reply.trained[place]:
                latest = place
            credited[latest] += reward
    return credited
