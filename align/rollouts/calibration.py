"""The units of a run's scores, found from the starting model's rewards so that one β suits every reward."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

FIRST_REPLIES = 32  # enough for most dense rewards
SPARSE_REPLIES = 256  # enough for a reward that most replies tie on, whose scale does not hang on a few of them
MOST_REPLIES = 1024
FIRST_ERROR = 0.22  # the relative error of the spread that is accepted at once. A normal reward's is 0.125
LATER_ERROR = 0.1  # and once the first replies have shown that the reward has a long tail
LEAST_SCALE = 0.2  # of a sparse reward's prize: the standard deviation of one that about 1 reply in 25 earns


@dataclass(frozen=True)
class Calibration:
    """Turns a raw reward into the score that is trained on.

    `scale` is infinite for as long as every reply has earned the same, which makes every score 0.
    `lowest` is the raw reward below which the cut-off penalty takes no reply.
    """

    centre: float
    scale: float
    lowest: float = -math.inf

    @classmethod
    def of(cls, rewards: Sequence[float]) -> Self:
        """Take the mean and the standard deviation of the starting model's rewards.

        The rarer a prize is, the smaller the deviation and the more it depends on luck. So the scale is never less
        than a fixed share of the prize: the mean distance from the usual reward of those that differ from it.
        """
        usual = statistics.median(rewards)
        if _are_alike(rewards):
            return cls(centre=usual, scale=math.inf, lowest=usual)
        prize = statistics.fmean(abs(reward - usual) for reward in rewards if reward != usual)
        scale = max(statistics.pstdev(rewards), LEAST_SCALE * prize)
        usually_fails = _mostly_tie(rewards) and usual < max(rewards)
        lowest = usual if usually_fails else min(rewards)
        return cls(statistics.fmean(rewards), scale, lowest)

    @property
    def has_scale(self) -> bool:
        return math.isfinite(self.scale)

    def score(self, reward: float, penalty: float = 0.0) -> float:
        """Centre and scale a reward, and take off the penalty as far as `lowest` allows.

        Under a sparse reward most replies fail. If some of those failures were penalised, ending early would be far
        easier to learn than succeeding.
        """
        unpenalised = (reward - self.centre) / self.scale
        least = (min(reward, self.lowest) - self.centre) / self.scale
        return max(unpenalised - penalty, least)


def are_enough(rewards: Sequence[float]) -> bool:
    """Return whether these rewards give a scale that another seed would also find."""
    if not rewards or _are_alike(rewards) or _mostly_tie(rewards, share=0.75):
        return len(rewards) >= SPARSE_REPLIES
    accepted = FIRST_ERROR if len(rewards) <= FIRST_REPLIES else LATER_ERROR
    return _relative_error_of_spread(rewards) <= accepted


def _are_alike(rewards: Sequence[float]) -> bool:
    """Return whether they differ by no more than rounding error."""
    return statistics.pstdev(rewards) <= max(1e-6 * abs(statistics.fmean(rewards)), 1e-30)


def _mostly_tie(rewards: Sequence[float], share: float = 0.5) -> bool:
    return rewards.count(statistics.median(rewards)) > share * len(rewards)


def _relative_error_of_spread(rewards: Sequence[float]) -> float:
    """Return the standard deviation's standard error, as a share of it: √((kurtosis - 1) / 4n)."""
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards)
    kurtosis = statistics.fmean(((reward - mean) / spread) ** 4 for reward in rewards)
    return math.sqrt(max(kurtosis - 1, 0.0) / (4 * len(rewards)))
