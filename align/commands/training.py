"""The commands that train. Each returns its run's summary, and imports only the learner that it needs."""

from typing import Any

from align import runs
from align.options import AgentOptions, PPOOptions, RewardOptions, resolve
from align.records import Metrics
from align.report import review


def train_reward(**options: Any) -> Metrics:
    """Train a Bradley-Terry reward model. See `align.options.RewardOptions`."""
    from align.trainers import RewardTrainer

    return runs.run(RewardTrainer, resolve(RewardOptions, options), review)


def train_ppo(**options: Any) -> Metrics:
    """Train a language model against a reward. See `align.options.PPOOptions`."""
    from align.trainers import PPOTrainer

    return runs.run(PPOTrainer, resolve(PPOOptions, options), review)


def train_agent(algorithm: str | None = None, **options: Any) -> Metrics:
    """Train a classic agent. See `align.options.AgentOptions`."""
    from align.agents import make_agent

    return runs.run(
        make_agent, resolve(AgentOptions, options | ({"algorithm": algorithm} if algorithm else {})), review
    )
