"""A Bradley-Terry reward model: σ(r_chosen - r_rejected) is trained to be the chance that chosen wins."""

from collections.abc import Callable, Sequence

from torch import Tensor

from align import lm
from align.options import RewardOptions
from align.records import Group
from align.trainers.offline import PairTrainer


class RewardTrainer(PairTrainer):
    wanted = "scores"

    def __init__(self, options: RewardOptions) -> None:
        super().__init__(options)
        self.model = self.load(lm.load_scorer)
        self.model.text_pairs = self.renderer.text_pairs is not None
        lm.place([self.model])
        self.optimiser = self.make_optimiser(self.model)

    def scoring(self, groups: Sequence[Group]) -> Callable[[lm.Outputs, slice], Tensor]:
        return lambda outputs, _: outputs.scores[:, 0]
