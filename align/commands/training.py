"""The commands that train. Each returns its run's summary, and imports only the learner that it needs."""

from collections.abc import Mapping
from typing import Any

from align import runs
from align.errors import UserError
from align.options import (
    AgentOptions,
    DPOOptions,
    GRPOOptions,
    PPOOptions,
    RewardOptions,
    RLOOOptions,
    SFTOptions,
    resolve,
)
from align.options.resuming import with_stored
from align.options.training import Offline, Online
from align.records import Metrics
from align.report import review
from align.system import processes
from align.system.terminal import say


def train_sft(**options: Any) -> Metrics:
    """Train a language model on demonstrations. See `align.options.SFTOptions`."""
    return _train(SFTOptions, options)


def train_reward(**options: Any) -> Metrics:
    """Train a Bradley-Terry reward model. See `align.options.RewardOptions`."""
    return _train(RewardOptions, options)


def train_dpo(**options: Any) -> Metrics:
    """Train a language model directly on preferences. See `align.options.DPOOptions`."""
    return _train(DPOOptions, options)


def train_ppo(**options: Any) -> Metrics:
    """Train a language model against a reward, with a critic. See `align.options.PPOOptions`."""
    return _train(PPOOptions, options)


def train_grpo(**options: Any) -> Metrics:
    """Train a language model against a reward with GRPO. See `align.options.GRPOOptions`."""
    return _train(GRPOOptions, options)


def train_rloo(**options: Any) -> Metrics:
    """Train a language model against a reward with RLOO. See `align.options.RLOOOptions`."""
    return _train(RLOOOptions, options)


def _train(kind: type[Offline] | type[Online], given: Mapping[str, Any]) -> Metrics:
    options: Any = resolve(kind, with_stored(kind, given))
    from align import trainers
    from align.trainers.memory import estimate

    if options.dry_run:
        say(str(found := estimate(options)), result=True)
        return {"bytes": found.total, "parts": found.parts}
    return runs.run(trainers.BY_COMMAND[kind.command], options, review)


def train_agent(algorithm: str | None = None, **options: Any) -> Metrics:
    """Train a classic agent. See `align.options.AgentOptions`."""
    from align.agents import make_agent

    if processes.count() > 1:
        raise UserError("An agent trains in one process. Start it without torchrun.")
    given = options | ({"algorithm": algorithm} if algorithm else {})
    return runs.run(make_agent, resolve(AgentOptions, with_stored(AgentOptions, given)), review)
