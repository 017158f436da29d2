"""A file for each algorithm that trains a language model. Each is a `Learner`, which a loop of your own can step."""

from align.trainers.dpo import DPOTrainer
from align.trainers.grpo import GRPOTrainer
from align.trainers.ppo import PPOTrainer
from align.trainers.reward import RewardTrainer
from align.trainers.rloo import RLOOTrainer
from align.trainers.sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "PPOTrainer", "RLOOTrainer", "RewardTrainer", "SFTTrainer"]
