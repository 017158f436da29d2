"""Scoring a policy on validation prompts during training, so that the run can keep its best step."""

import math
import statistics
from functools import cached_property

from align import lm, rl
from align.evaluation.policies import PolicyComparison, ScoredReplies
from align.records import Metrics
from align.rollouts.collector import Collector

FLOOR_ERRORS = 3  # standard errors by which a step must be worse than the start, for that to be more than noise


class Validator:
    """Judges every step, and the starting model, on the same prompts with the same random numbers.

    `beta` is the KL coefficient that the run starts with, so that steps which were trained under others compare.
    """

    def __init__(self, comparison: PolicyComparison, collector: Collector, beta: float) -> None:
        self.comparison = comparison
        self.collector = collector
        self.beta = beta

    def validate(self, policy: lm.Model) -> Metrics:
        """Return validation metrics. Their `score` is what training maximises: the mean score less the KL penalty."""
        current = self.comparison.sample_and_score(policy)
        kl = self.comparison.kl(policy, current.replies)
        net_reward = statistics.fmean(self._calibrated_scores(current)) - self.beta * kl
        metrics: Metrics = {"score": net_reward, "net_reward": net_reward, "kl": kl}
        metrics |= {name: float(scores.mean()) for name, scores in current.scores.items()}
        if "judge" in self.comparison.judges:
            metrics |= self._gains(current)
        return metrics

    def floor(self) -> float:
        """Return the score under which a step is surely far worse than the start.

        That is the start's own score, less a standard deviation of the reward, or more where so few replies are
        judged that noise could explain as much.
        """
        scores = self._calibrated_scores(self._start)
        spread = max(statistics.pstdev(scores), 1.0)  # a few scores may agree by chance
        error_of_difference = spread * math.sqrt(2 / len(scores))
        return statistics.fmean(scores) - max(1.0, FLOOR_ERRORS * error_of_difference)

    @cached_property
    def _start(self) -> ScoredReplies:
        return self.comparison.sample_and_score(self.comparison.reference)

    def _calibrated_scores(self, scored: ScoredReplies) -> list[float]:
        return self.collector.scores(scored.replies, scored.scores["reward"].tolist())

    def _gains(self, current: ScoredReplies) -> Metrics:
        """Return how much each judge's score has risen since the start, with its standard error."""
        metrics: Metrics = {}
        for name, scores in current.scores.items():
            if name in self._start.scores:  # a reward may have applied to none of the starting replies
                gains = scores - self._start.scores[name]
                metrics[f"{name}_gain"] = float(gains.mean())
                metrics[f"{name}_error"] = rl.standard_error(gains, self.comparison.clusters)
        return metrics
