"""The table of the algorithms that train a language model.

An algorithm's command, its `align.train_NAME`, its place in recipes, its memory estimate, the checks before a chain and
its verdict all come from its line here, which is read at the time of use.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal

from align.errors import UserError, suggest

Role = Literal["policy", "reference", "critic", "scorer"]


@dataclass(frozen=True)
class Algorithm:
    """One trainer. A class may be given as `module:Class`, so that reading the table loads no torch."""

    name: str  # of its command
    options: str | type  # another algorithm's class will do, if it needs no options of its own
    trainer: str | type
    roles: tuple[Role, ...]  # the models that it may load, besides those that --reward and --judge name
    data: Literal["prompts", "preferences", "anything"]  # what its rows must hold
    verdict: Literal["imitation", "preference", "rl"]  # which curves and figures say whether it learns

    @property
    def options_class(self) -> Any:
        return _resolved(self.options).for_command(self.name)

    @property
    def trainer_class(self) -> Any:
        return _resolved(self.trainer)

    @property
    def trains_policy(self) -> bool:
        """Whether its result is a language model. If not, it is a reward model."""
        return "policy" in self.roles


# fmt: off
TABLE = [
    Algorithm("sft", "align.options:SFTOptions", "align.trainers:SFTTrainer",
              roles=("policy",), data="anything", verdict="imitation"),
    Algorithm("reward", "align.options:RewardOptions", "align.trainers:RewardTrainer",
              roles=("scorer",), data="preferences", verdict="preference"),
    Algorithm("dpo", "align.options:DPOOptions", "align.trainers:DPOTrainer",
              roles=("policy", "reference"), data="preferences", verdict="preference"),
    Algorithm("ppo", "align.options:PPOOptions", "align.trainers:PPOTrainer",
              roles=("policy", "reference", "critic"), data="prompts", verdict="rl"),
    Algorithm("grpo", "align.options:GRPOOptions", "align.trainers:GRPOTrainer",
              roles=("policy", "reference"), data="prompts", verdict="rl"),
    Algorithm("rloo", "align.options:RLOOOptions", "align.trainers:RLOOTrainer",
              roles=("policy", "reference"), data="prompts", verdict="rl"),
]
# fmt: on


def names() -> list[str]:
    return [algorithm.name for algorithm in TABLE]


def policy_trainers() -> list[str]:
    """Return the names of the algorithms whose result is a language model."""
    return [algorithm.name for algorithm in TABLE if algorithm.trains_policy]


def reward_model_trainers() -> list[str]:
    """Return the names of the algorithms whose result is a reward model."""
    return [algorithm.name for algorithm in TABLE if not algorithm.trains_policy]


def find(name: str) -> Algorithm:
    for algorithm in TABLE:
        if algorithm.name == name:
            return algorithm
    raise UserError(f"There is no trainer {name}.{suggest(name, names())} The trainers are {', '.join(names())}.")


def _resolved(kind: str | type) -> Any:
    return resolve_name(kind) if isinstance(kind, str) else kind
