"""A file for each algorithm that trains a language model. Each is a `Learner`, which a loop of your own can step."""

from align.trainers.ppo import PPOTrainer
from align.trainers.reward import RewardTrainer

__all__ = ["PPOTrainer", "RewardTrainer"]
