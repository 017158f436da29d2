"""Episodes as tensors: what advantages are estimated from, for language models and agents alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

from align.rl.masks import at_next_step, last_steps, move_steps
from align.rl.returns import gae


@dataclass(frozen=True)
class Episodes:
    """Every tensor is [rows, time]. A row may hold several episodes, or parts of them.

    `mask` marks the policy's own steps. A gap in it ends no episode: only `terminated` and `truncated` do.
    """

    rewards: Tensor
    values: Tensor
    next_values: Tensor
    terminated: Tensor
    truncated: Tensor
    mask: Tensor

    @classmethod
    def of_replies(cls, rewards: Tensor, values: Tensor, mask: Tensor) -> "Episodes":
        """Make each reply one episode, which ends at the model's last token.

        A reply is scored as it stands, cut off or not, so it always counts as terminated.
        """
        return cls(
            rewards=rewards,
            values=values,
            next_values=at_next_step(values, mask),
            terminated=last_steps(mask),
            truncated=torch.zeros_like(mask),
            mask=mask,
        )

    def gae(self, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
        """Return the advantages and the returns, as `rl.gae` does."""
        return gae(self.rewards, self.values, self.next_values, self.terminated, self.truncated, self.mask, gamma, lam)

    def one_per_row(self) -> tuple["Episodes", Tensor]:
        """Return the same steps in the same order, with a row for each episode and no gaps.

        The second result holds the row that each episode came from.
        """
        unfinished = last_steps(self.mask) & ~self.terminated
        truncated = self.truncated | unfinished
        ends = (self.terminated | truncated)[self.mask].nonzero()[:, 0]  # places among the steps that count
        lengths = ends.diff(prepend=ends.new_full((1,), -1))
        mask = torch.arange(self.mask.shape[1], device=ends.device) < lengths[:, None]
        fields = vars(self) | {"truncated": truncated}
        episodes = Episodes(**{name: move_steps(steps, self.mask, mask) for name, steps in fields.items()})
        source_rows = self.mask.nonzero()[ends, 0]
        return episodes, source_rows
