"""Policy losses and advantages, for trainers, agents and the checks alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from align import rl
from align.errors import UserError
from align.objectives.functions import call_on_tensors, try_gradient
from align.options.shared import SurrogateOptions
from align.system.functions import UserFunction


class PolicyBatch(NamedTuple):
    """What a policy loss is computed from. Every tensor is [replies, tokens], or [steps] for an agent."""

    logp: Tensor  # under the policy that is being trained, with its gradient
    old_logp: Tensor  # under the policy that sampled the rollout
    ref_logp: Tensor  # under the reference model
    entropy: Tensor
    advantages: Tensor
    mask: Tensor


class Objective:
    """Applies `--advantage`, `--loss` and `--entropy-coef` to an algorithm's own advantages and loss.

    A user's functions are tried on a small batch at once, so that a mistake in them costs no waiting.
    """

    def __init__(self, options: SurrogateOptions) -> None:
        self.options = options
        self.clip = options.clip
        self.gamma = getattr(options, "gamma", 1.0)
        self.lam = getattr(options, "lam", 1.0)
        self._loss = None if options.loss is None else UserFunction(options.loss, options.settings)
        self._advantage = None if options.advantage is None else UserFunction(options.advantage, options.settings)
        self.functions = [function for function in (self._loss, self._advantage) if function]
        self._try_functions()

    def _try_functions(self) -> None:
        mask = torch.tensor([[True, True, True], [True, True, False]])
        numbers = -torch.arange(1.0, 7).view(2, 3) / 4
        if self._advantage:
            rewards = numbers.masked_fill(~mask, 0.0)
            self.advantages(rl.Episodes.of_replies(rewards, rewards.square(), mask), torch.zeros(2, dtype=torch.long))

        def loss(logp: Tensor) -> Tensor:
            return self.loss(PolicyBatch(logp, numbers, numbers, entropy=-logp, advantages=numbers + 1, mask=mask))

        try_gradient(loss, numbers)

    @property
    def needs_entropy(self) -> bool:
        """Whether the loss uses the policy's entropy, which is costly and so is computed only on request."""
        return bool(self.options.entropy_coef) or (self._loss is not None and self._loss.takes("entropy"))

    def final_advantages(self, advantages: Tensor, episodes: rl.Episodes, groups: Tensor) -> Tensor:
        """Return an algorithm's own advantages, or in their place those of `--advantage`."""
        if self._advantage is None:
            return advantages
        return self._user_advantages(self._advantage, episodes, groups)

    def final_loss(self, surrogate: Tensor, batch: PolicyBatch) -> Tensor:
        """Return an algorithm's own loss, or in its place `--loss`, less the entropy bonus."""
        losses = surrogate if self._loss is None else self._user_loss(self._loss, batch)
        if self.options.entropy_coef:
            return losses - self.options.entropy_coef * batch.entropy
        return losses

    def advantages(self, episodes: rl.Episodes, groups: Tensor) -> Tensor:
        """Return the final advantages of PPO, whose own are whitened GAE."""
        if self._advantage is not None:
            return self._user_advantages(self._advantage, episodes, groups)
        advantages, _ = episodes.gae(self.gamma, self.lam)
        return rl.whiten(advantages, episodes.mask)

    def loss(self, batch: PolicyBatch) -> Tensor:
        """Return the final loss of PPO, whose own is the clipped surrogate."""
        return self.final_loss(rl.clipped_surrogate(batch.logp - batch.old_logp, batch.advantages, self.clip), batch)

    def step_loss(
        self, logp: Tensor, old_logp: Tensor, ref_logp: Tensor, entropy: Tensor | None, advantages: Tensor
    ) -> Tensor:
        """Return the loss of each of an agent's steps. To a user's loss, each is a reply of one token."""
        if entropy is None:
            entropy = torch.zeros_like(old_logp)
        batch = PolicyBatch(logp, old_logp, ref_logp, entropy, advantages, torch.ones_like(old_logp, dtype=torch.bool))
        if self._loss is None:
            return self.loss(batch)
        return self.loss(PolicyBatch(*(steps[:, None] for steps in batch)))[:, 0]

    def _user_advantages(self, function: UserFunction, episodes: rl.Episodes, groups: Tensor) -> Tensor:
        """The function sees each episode as a row with its gaps closed, so it need not know of them."""
        unbroken, source_rows = episodes.one_per_row()
        offered = vars(unbroken) | {"groups": groups[source_rows]}
        result = call_on_tensors(function, "--advantage", offered, self._hyperparameters())
        advantages = rl.move_steps(result.detach().float(), unbroken.mask, episodes.mask)
        if not advantages.isfinite().all():
            raise UserError(f"--advantage: {function.name} returned a value that is not finite.")
        return advantages

    def _user_loss(self, function: UserFunction, batch: PolicyBatch) -> Tensor:
        offered = {
            "log_ratio": batch.logp - batch.old_logp,
            "advantages": batch.advantages,
            "logp": batch.logp,
            "ref_logp": batch.ref_logp,
            "entropy": batch.entropy,
            "mask": batch.mask,
        }
        losses = call_on_tensors(function, "--loss", offered, self._hyperparameters())
        if not losses.requires_grad:
            raise UserError(f"--loss: what {function.name} returns has no gradient. Use log_ratio or logp.")
        return losses

    def _hyperparameters(self) -> dict[str, float]:
        return {"clip": self.clip, "gamma": self.gamma, "lam": self.lam}
