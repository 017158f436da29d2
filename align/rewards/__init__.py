"""One interface over reward models, other people's classifiers and Python functions."""

from collections.abc import Callable
from typing import Any

from align.errors import UserError
from align.functions import names_a_function
from align.hardware import Hardware
from align.options.shared import Judging
from align.pretrained import Pretrained
from align.rewards.function import FunctionReward
from align.rewards.model import ModelReward

Reward = FunctionReward | ModelReward  # each has `functions` and `check`, and is called on responses for scores

__all__ = ["FunctionReward", "ModelReward", "Reward", "load_reward"]


def load_reward(options: Judging, judge: str | Callable[..., Any] | None = None) -> Reward:
    """--reward, or a second `judge`, which --reward-label does not apply to."""
    reward, label = (options.reward, options.reward_label) if judge is None else (judge, None)
    if isinstance(reward, str) and not names_a_function(reward):
        return ModelReward(Pretrained.find(reward, options.trust_remote_code), label, Hardware.of(options))
    if label is not None:
        raise UserError("--reward-label is for a classifier, and --reward is a function.")
    return FunctionReward(reward, options.settings)
