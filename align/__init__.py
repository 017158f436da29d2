"""Align language models with feedback: preference pairs, a reward model, then token-level PPO.

Each function takes the options of its command as keywords, and loads on first use.
"""

from typing import TYPE_CHECKING, Any

from align import commands
from align.errors import UserError

if TYPE_CHECKING:
    from align.commands.checking import check
    from align.commands.evaluating import evaluate
    from align.commands.inspection import inspect_data
    from align.commands.quickstart import quickstart
    from align.commands.reporting import make_report
    from align.commands.rows import make_pairs, sample, score
    from align.commands.training import train_agent, train_ppo, train_reward

__all__ = [
    "UserError",
    "check",
    "evaluate",
    "inspect_data",
    "make_pairs",
    "make_report",
    "quickstart",
    "sample",
    "score",
    "train_agent",
    "train_ppo",
    "train_reward",
]


def __getattr__(name: str) -> Any:
    for command, (_, function) in commands.FUNCTIONS.items():
        if function == name:
            return commands.function(command)
    raise AttributeError(f"module 'align' has no attribute {name!r}")
