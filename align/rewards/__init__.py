"""One interface over reward models, other people's classifiers and Python functions."""

from align.errors import UserError
from align.functions import function_file
from align.hardware import Hardware
from align.options.shared import Judging
from align.pretrained import Pretrained
from align.rewards.function import FunctionReward
from align.rewards.model import ModelReward

Reward = FunctionReward | ModelReward  # each has `functions` and `check`, and is called on responses for scores

__all__ = ["FunctionReward", "ModelReward", "Reward", "load_reward"]


def load_reward(options: Judging, hardware: Hardware) -> Reward:
    reward = options.reward
    if isinstance(reward, str) and not function_file(reward) and not reward.lower().endswith(".py"):
        return ModelReward(Pretrained.find(reward), options.reward_label, hardware)
    if options.reward_label is not None:
        raise UserError("--reward-label is for a classifier, and --reward is a function.")
    return FunctionReward(reward, options.settings)
