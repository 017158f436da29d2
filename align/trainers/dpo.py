"""DPO (Rafailov et al. 2023): Bradley-Terry on the policy's own implicit reward, β log(π / π_ref).

The reference sees each reply once, when its batch first comes up, so a short run does not pay for the whole file.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from align import data, lm
from align.options import DPOOptions
from align.records import Group, Metrics, Reply
from align.trainers.offline import PairTrainer


class DPOTrainer(PairTrainer):
    wanted = "logp"
    default_rate = 1e-5

    def __init__(self, options: DPOOptions) -> None:
        super().__init__(options)
        self.policy = self.load(lm.load_policy)
        self.reference, self.beta = lm.reference_for(self.policy), options.beta
        lm.place([self.policy, self.reference])
        self.optimiser = self.make_optimiser(self.policy)
        self._known: dict[str, float] = {}  # the reference's log-probability of each reply that it has seen

    def scoring(self, groups: Sequence[Group]) -> Callable[[lm.Outputs, slice], Tensor]:
        reference = self._reference_logp(groups)
        return lambda outputs, rows: self.beta * (outputs.logp.sum(1) - reference[rows])

    def validate(self) -> Metrics:
        """On people's preferences this loss moves by less than its noise, which must not throw later steps away."""
        found = super().validate()
        return found and found | {"tolerance": found["loss_error"]}

    def _reference_logp(self, groups: Sequence[Group]) -> Tensor:
        keys = [[_key(group, reply) for reply in group.replies] for group in groups]
        unseen = [
            {key: reply for key, reply in zip(own, group.replies, strict=True) if key not in self._known}
            for own, group in zip(keys, groups, strict=True)
        ]
        if new := [replace(g, replies=(*each.values(),)) for g, each in zip(groups, unseen, strict=True) if each]:
            found = lm.infer(self.reference, new, "logp").logp.sum(1).tolist()
            self._known.update(zip(chain(*unseen), found, strict=True))
        return torch.tensor([self._known[key] for key in chain(*keys)], device=self.hardware.device)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reference": dict(self._known)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._known = dict(state["reference"])


def _key(group: Group, reply: Reply) -> str:
    return data.checksum([group.prompt, reply.ids])[:24]
