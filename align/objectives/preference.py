"""Losses on pairs of replies."""

import torch
from torch import Tensor

from align import rl
from align.objectives.functions import call_on_tensors, try_gradient
from align.options.training import PreferenceOptions
from align.system.functions import UserFunction, refuse_unused


class PairObjective:
    """One value a pair, from the two replies' scores."""

    def __init__(self, options: PreferenceOptions) -> None:
        self.smoothing, self.beta = options.label_smoothing, getattr(options, "beta", 1.0)
        self._ipo = options.command == "dpo" and str(options.loss).lower() == "ipo"
        self._loss = None if options.loss is None or self._ipo else UserFunction(options.loss, options.settings)
        refuse_unused(options.settings, [self._loss] if self._loss else [])
        scores = torch.tensor([1.0, -0.5, 0.25])
        try_gradient(lambda chosen: self(chosen, chosen.flip(0) / 2, torch.ones(3), torch.zeros(3)), scores)

    def __call__(self, chosen: Tensor, rejected: Tensor, label: Tensor, margin: Tensor) -> Tensor:
        label = label + self.smoothing * (1 - 2 * label)
        if self._loss is not None:
            offered = {"chosen": chosen, "rejected": rejected, "label": label, "margin": margin}
            return call_on_tensors(self._loss, "--loss", offered, {"beta": self.beta}, "pair")
        if self._ipo:
            return rl.ipo(chosen, rejected, label, margin, self.beta)
        return rl.bradley_terry(chosen, rejected, label, margin)
