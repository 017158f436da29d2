"""Align language models with feedback: preference pairs, a reward model, then token-level PPO.

Each function takes the options of its command as keywords, and loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from align import commands
from align.errors import UserError

if TYPE_CHECKING:
    from align.commands.chains import quickstart, run_recipe
    from align.commands.chat import chat
    from align.commands.check import check
    from align.commands.evaluation import evaluate
    from align.commands.inspection import inspect_data
    from align.commands.report import make_report
    from align.commands.rows import make_pairs, sample, score
    from align.commands.training import (
        train_agent,
        train_dpo,
        train_grpo,
        train_ppo,
        train_reward,
        train_rloo,
        train_sft,
    )

__version__ = "0.1.0"

__all__ = [
    "UserError",
    "chat",
    "check",
    "evaluate",
    "inspect_data",
    "make_pairs",
    "make_report",
    "quickstart",
    "run_recipe",
    "sample",
    "score",
    "train_agent",
    "train_dpo",
    "train_grpo",
    "train_ppo",
    "train_reward",
    "train_rloo",
    "train_sft",
]


def __getattr__(name: str) -> Any:
    for command, function in commands.function_names().items():
        if function == name:
            return commands.function(command)
    if name in ("agents", "algorithms", "checks", "envs", "options", "rl", "trainers"):
        return import_module(f"align.{name}")
    raise AttributeError(f"module 'align' has no attribute {name!r}")
