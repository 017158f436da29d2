"""Advantages and losses: ours, or the user's own functions."""

from align.objectives.policy import Objective, PolicyBatch

__all__ = ["Objective", "PolicyBatch"]
