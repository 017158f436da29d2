"""Judging models on held-out data."""

from align.evaluation.policies import compare_policies
from align.evaluation.replies import Replies, draw_replies
from align.evaluation.reward_models import PairBatch, judge_reward_model

__all__ = ["PairBatch", "Replies", "compare_policies", "draw_replies", "judge_reward_model"]
