"""Advantages and losses: ours, or the user's own functions."""

from align.objectives.policy import Objective, PolicyBatch
from align.objectives.preference import PairObjective
from align.rl import Episodes

__all__ = ["Episodes", "Objective", "PairObjective", "PolicyBatch"]
