"""The actor's loop, which PPO, GRPO and RLOO share: an update of the policy for each minibatch of a rollout."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from align import lm
from align.objectives import PolicyBatch
from align.records import Metrics
from align.rollouts.episodes import Rollout
from align.trainers import update_size
from align.trainers.minibatches import Rows, infer_on, rows_outside, update_on


@dataclass(frozen=True)
class ActorUpdate:
    """What updating the policy on one rollout used, and what came of it."""

    old_logp: Tensor
    advantages: Tensor
    metrics: Metrics


@dataclass(frozen=True)
class ActorLoop:
    """The updates of the policy on one rollout."""

    optimiser: lm.Optimiser
    rollout: Rollout
    advantages: Tensor
    loss: Callable[[PolicyBatch], Tensor]  # returns one value a token
    needs_entropy: bool
    max_update_kl: float
    has_signal: bool  # without it, the loss is measured but the policy is left alone
    weigh_replies_equally: bool  # and not tokens

    def run(self, minibatches: list[Rows], old_logp: Tensor | None) -> ActorUpdate:
        """Update on each minibatch in turn, until the policy has moved `max_update_kl` from the one that sampled.

        Where `old_logp` is None, the first training pass finds those of its own rows, which saves a pass over them.
        """
        first, *later = minibatches
        if old_logp is None:
            old_logp = torch.zeros_like(self.rollout.ref_logp)
            if other_rows := rows_outside(self.rollout, first):
                old_logp[other_rows] = infer_on(self.optimiser.model, self.rollout, other_rows, "logp").logp
            updates = [self._update(first, old_logp=None)]
            old_logp[first] = updates[0].outputs.logp
        else:
            updates = [self._update(first, old_logp)]
        for minibatch in later:
            if updates[-1].outcome == "called off":
                break
            updates.append(self._update(minibatch, old_logp, check_kl=True))

        applied = sum(update.outcome == "applied" for update in updates)
        update_kl, share = 0.0, 1.0
        if applied and len(updates) == 1:  # there was no later update to call off, so this one is scaled back
            update_kl, share = update_size.shorten(self.optimiser, self.rollout, old_logp, self.max_update_kl)
        elif applied:
            update_kl = update_size.measure(self.optimiser.model, self.rollout, old_logp)
        metrics = {
            "loss": statistics.fmean(update.loss for update in updates),
            "update_kl": update_kl,
            "update_share": share,
            "updates": applied,
            "rejected": sum(update.outcome == "not finite" for update in updates),
        }
        return ActorUpdate(old_logp, self.advantages, metrics)

    def _update(self, minibatch: Rows, old_logp: Tensor | None, check_kl: bool = False) -> lm.Update:
        """Without `old_logp`, the policy has not moved yet, so those that it gives now are the old ones."""

        def loss(outputs: lm.Outputs, rows: Rows) -> Tensor:
            batch = PolicyBatch(
                logp=outputs.logp,
                old_logp=outputs.logp.detach() if old_logp is None else old_logp[rows],
                ref_logp=self.rollout.ref_logp[rows],
                entropy=outputs.entropy,
                advantages=self.advantages[rows],
                mask=outputs.mask,
            )
            if self.weigh_replies_equally:  # the mean over tokens becomes a mean over replies of each one's mean
                lengths = self.rollout.mask.sum(1, keepdim=True).float()
                return self.loss(batch) * lengths[minibatch].mean() / lengths[rows].clamp(min=1)
            return self.loss(batch)

        def allowed(outputs: lm.Outputs) -> bool:
            if not self.has_signal:
                return False
            if check_kl and old_logp is not None:  # clipping alone does not bound how far the policy moves
                return update_size.update_kl(old_logp[minibatch], outputs) <= self.max_update_kl
            return True

        wanted: lm.Wanted = "logp and entropy" if self.needs_entropy else "logp"
        return update_on(self.optimiser, self.rollout, minibatch, wanted, loss, allowed)
