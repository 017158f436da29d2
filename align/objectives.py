"""PPO's advantages and policy loss: ours, or the user's own functions. Both PPOs and the checks go through here."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from align import rl
from align.errors import UserError, first_line
from align.functions import AskingFunction
from align.options.shared import Clipping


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
    """A user's functions are tried on a small batch at once, so that a mistake in them costs no waiting."""

    def __init__(self, options: Clipping) -> None:
        self.options, self.clip = options, options.clip
        self._loss, self._advantage = (
            None if function is None else AskingFunction(function, options.settings)
            for function in (options.loss, options.advantage)
        )
        self.functions = [function for function in (self._loss, self._advantage) if function]
        mask, steps = torch.tensor([[True, True, True], [True, True, False]]), -torch.arange(1.0, 7).view(2, 3) / 4
        logp = steps.clone().requires_grad_()
        advantages = self.advantages(
            Episodes.of_replies(steps * mask, steps.square() * mask, mask), torch.zeros(2).long()
        )
        with torch.enable_grad():
            losses = self.loss(logp, steps, steps, -logp, advantages, mask)
            try:
                losses.sum().backward()
            except RuntimeError as error:
                raise UserError(f"--loss has no gradient that torch can find: {first_line(error)}") from error

    def takes(self, name: str) -> bool:
        """Whether the user's loss asks for this input, which may take work to find."""
        return self._loss is not None and self._loss.takes(name)

    def advantages(self, episodes: Episodes, groups: Tensor) -> Tensor:
        """`groups` numbers the rows, alike for those that share a prompt. A user's advantages are used as they are."""
        if self._advantage is None:
            return rl.whiten(episodes.gae(self.options.gamma, self.options.lam)[0], episodes.mask)
        whole, rows = episodes.one_a_row()
        offered = vars(whole) | {"groups": groups[rows]}
        found = self._call(self._advantage, "--advantage", offered).detach().float()[whole.mask]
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
            losses = self._call(self._loss, "--loss", offered | {"entropy": entropy, "mask": mask})
            if not losses.requires_grad:
                raise UserError(f"--loss: what {self._loss.name} returns has no gradient. Use log_ratio or logp.")
        return losses - self.options.entropy_coef * entropy if self.options.entropy_coef else losses

    def _call(self, function: AskingFunction, flag: str, tensors: dict[str, Tensor]) -> Tensor:
        offered: dict[str, Any] = {name: tensor.clone() for name, tensor in tensors.items()}  # it may write to them
        offered |= {"clip": self.clip, "gamma": self.options.gamma, "lam": self.options.lam}
        function.check(offered, flag)
        shape = list(tensors["mask"].shape)
        try:
            result = function(offered)
        except Exception as error:
            raise UserError(f"{flag}: {function.name} raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Tensor) or list(result.shape) != shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UserError(f"{flag}: {function.name} must return one value a token, shaped {shape}, and not {found}.")
        return result
