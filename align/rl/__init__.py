"""The maths of reinforcement learning, as pure functions of tensors.

Time is the last axis. A mask's True means "counts". A loss returns one value a step, and the caller reduces it.
"""

from align.rl.baselines import group_relative, leave_one_out, within_groups
from align.rl.episodes import Episodes
from align.rl.intervals import share_interval, standard_error
from align.rl.kl import KLCoefficient, kl_estimate, kl_shaped_rewards
from align.rl.losses import bradley_terry, clipped_surrogate, entropy, ipo, squashed_log_prob, value_loss
from align.rl.masks import last_steps, move_steps
from align.rl.returns import discounted_returns, gae, td_error, td_target
from align.rl.schedules import Schedule
from align.rl.statistics import explained_variance, masked_mean, whiten

__all__ = [
    "Episodes",
    "KLCoefficient",
    "Schedule",
    "bradley_terry",
    "clipped_surrogate",
    "discounted_returns",
    "entropy",
    "explained_variance",
    "gae",
    "group_relative",
    "ipo",
    "kl_estimate",
    "kl_shaped_rewards",
    "last_steps",
    "leave_one_out",
    "masked_mean",
    "move_steps",
    "share_interval",
    "squashed_log_prob",
    "standard_error",
    "td_error",
    "td_target",
    "value_loss",
    "whiten",
    "within_groups",
]
