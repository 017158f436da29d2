"""Advantages and losses: ours, or the user's own functions."""

from align.objectives.policy import Episodes, Objective
from align.objectives.preference import PairObjective

__all__ = ["Episodes", "Objective", "PairObjective"]
