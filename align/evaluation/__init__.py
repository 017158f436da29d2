"""Judging models on held-out data."""

from align.evaluation.pairs import PairBatch
from align.evaluation.policies import PolicyComparison
from align.evaluation.reward_models import PairEvaluation, judge_reward_model

__all__ = ["PairBatch", "PairEvaluation", "PolicyComparison", "judge_reward_model"]
