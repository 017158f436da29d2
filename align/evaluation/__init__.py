"""Judging models on held-out data."""

from align.evaluation.pairs import PairBatch
from align.evaluation.policies import Contest
from align.evaluation.replies import Replies, draw_replies
from align.evaluation.reward_models import judge_reward_model

__all__ = ["Contest", "PairBatch", "Replies", "draw_replies", "judge_reward_model"]
