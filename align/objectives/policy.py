"""Policy losses and advantages, for trainers, agents and the checks alike."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from align import rl
from align.errors import UserError
from align.objectives.functions import call_on_tensors, try_gradient
from align.options.shared import SurrogateOptions
from align.system.functions import UserFunction


@dataclass(frozen=True)
class Episodes:
    """Steps as [rows, time]. A row may hold several episodes, or parts of them."""

    rewards: Tensor
    values: Tensor
    next_values: Tensor
    terminated: Tensor
    truncated: Tensor
    mask: Tensor

    @classmethod
    def of_replies(cls, rewards: Tensor, values: Tensor, mask: Tensor) -> "Episodes":
        """A reply is scored as it stands, cut off or not, so its last token always ends the episode."""
        last = mask & ~F.pad(mask[:, 1:], (0, 1))
        return cls(rewards, values, F.pad(values[:, 1:], (0, 1)), last, torch.zeros_like(last), mask)

    def gae(self, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
        return rl.gae(
            self.rewards, self.values, self.next_values, self.terminated, self.truncated, self.mask, gamma, lam
        )

    def one_a_row(self) -> tuple["Episodes", Tensor]:
        """The same steps in the same order with a row for each episode, as replies are, and each new row's old one."""
        last = F.pad(~self.mask[:, 1:], (0, 1), value=True)
        cut = self.truncated | (last & ~self.terminated)
        ends = (self.terminated | cut)[self.mask].nonzero()[:, 0]
        lengths = ends.diff(prepend=ends.new_full((1,), -1))
        mask = torch.arange(self.mask.shape[1], device=ends.device) < lengths[:, None]
        parts = (self.rewards, self.values, self.next_values, self.terminated, cut, self.mask)
        spread = (part.new_zeros(mask.shape).masked_scatter(mask, part[self.mask]) for part in parts)
        return Episodes(*spread), self.mask.nonzero()[ends, 0]


class Objective:
    """`baseline` gives the algorithm's own advantages, by default whitened GAE.

    A user's functions are tried on a small batch at once, so that a mistake in them costs no waiting.
    """

    def __init__(self, options: SurrogateOptions, baseline: Callable[[Episodes], Tensor] | None = None) -> None:
        self.options, self.clip = options, options.clip
        self.gamma, self.lam = getattr(options, "gamma", 1.0), getattr(options, "lam", 1.0)
        self._baseline = baseline or self._whitened_gae
        self._loss, self._advantage = (
            None if function is None else UserFunction(function, options.settings)
            for function in (options.loss, options.advantage)
        )
        self.functions = [function for function in (self._loss, self._advantage) if function]
        mask, steps = torch.tensor([[True, True, True], [True, True, False]]), -torch.arange(1.0, 7).view(2, 3) / 4
        if self._advantage:
            self.advantages(Episodes.of_replies(steps * mask, steps.square() * mask, mask), torch.zeros(2).long())
        try_gradient(lambda logp: self.loss(logp, steps, steps, -logp, steps + 1, mask), steps)

    def _whitened_gae(self, episodes: Episodes) -> Tensor:
        return rl.whiten(episodes.gae(self.gamma, self.lam)[0], episodes.mask)

    @property
    def needs_entropy(self) -> bool:
        """It takes work to find."""
        return bool(self.options.entropy_coef) or (self._loss is not None and self._loss.takes("entropy"))

    def advantages(self, episodes: Episodes, groups: Tensor) -> Tensor:
        """`groups` numbers the rows, alike for those that share a prompt. A user's advantages are used as they are."""
        if self._advantage is None:
            return self._baseline(episodes)
        whole, rows = episodes.one_a_row()
        offered = vars(whole) | {"groups": groups[rows]}
        found = call_on_tensors(self._advantage, "--advantage", offered, self._numbers()).detach().float()[whole.mask]
        if not found.isfinite().all():
            raise UserError(f"--advantage: {self._advantage.name} returned a value that is not finite.")
        return torch.zeros_like(episodes.rewards).masked_scatter(episodes.mask, found)

    def loss(
        self, logp: Tensor, old_logp: Tensor, ref_logp: Tensor, entropy: Tensor, advantages: Tensor, mask: Tensor
    ) -> Tensor:
        """One value a step, the entropy bonus included."""
        if self._loss is None:
            losses = rl.clipped_surrogate(logp - old_logp, advantages, self.clip)
        else:
            offered = {"log_ratio": logp - old_logp, "advantages": advantages, "logp": logp, "ref_logp": ref_logp}
            losses = call_on_tensors(
                self._loss, "--loss", offered | {"entropy": entropy, "mask": mask}, self._numbers()
            )
            if not losses.requires_grad:
                raise UserError(f"--loss: what {self._loss.name} returns has no gradient. Use log_ratio or logp.")
        return losses - self.options.entropy_coef * entropy if self.options.entropy_coef else losses

    def step_loss(self, logp: Tensor, old: Tensor, ref: Tensor, entropy: Tensor | None, advantages: Tensor) -> Tensor:
        """For an agent's lone steps. To a user's loss, each is a reply of one token."""
        steps = logp, old, ref, torch.zeros_like(old) if entropy is None else entropy, advantages
        mask = torch.ones_like(old, dtype=torch.bool)
        if self._loss is None:
            return self.loss(*steps, mask)
        return self.loss(*(x[:, None] for x in (*steps, mask)))[:, 0]

    def _numbers(self) -> dict[str, float]:
        return {"clip": self.clip, "gamma": self.gamma, "lam": self.lam}
