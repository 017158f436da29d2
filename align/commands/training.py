"""The commands that train. Each returns its run's summary, and imports only the learner that it needs."""

from collections.abc import Callable, Mapping
from typing import Any

from align import algorithms, runs
from align.errors import UserError
from align.options import AgentOptions, resolve
from align.options.resuming import with_epochs_as_steps, with_stored
from align.records import Metrics
from align.report import review
from align.system import processes
from align.system.terminal import say


def train_sft(**options: Any) -> Metrics:
    """Train a language model on demonstrations. See `align.options.SFTOptions`."""
    return _train("sft", options)


def train_reward(**options: Any) -> Metrics:
    """Train a Bradley-Terry reward model. See `align.options.RewardOptions`."""
    return _train("reward", options)


def train_dpo(**options: Any) -> Metrics:
    """Train a language model directly on preferences. See `align.options.DPOOptions`."""
    return _train("dpo", options)


def train_ppo(**options: Any) -> Metrics:
    """Train a language model against a reward, with a critic. See `align.options.PPOOptions`."""
    return _train("ppo", options)


def train_grpo(**options: Any) -> Metrics:
    """Train a language model against a reward with GRPO. See `align.options.GRPOOptions`."""
    return _train("grpo", options)


def train_rloo(**options: Any) -> Metrics:
    """Train a language model against a reward with RLOO. See `align.options.RLOOOptions`."""
    return _train("rloo", options)


def training_function(name: str) -> Callable[..., Metrics]:
    """Return `align.train_NAME`. Those written out above add only a docstring and types for editors to show."""

    def train(**options: Any) -> Metrics:
        return _train(name, options)

    train.__name__ = train.__qualname__ = f"train_{name}"
    train.__doc__ = algorithms.find(name).options_class.__doc__
    return globals().get(train.__name__, train)


def _train(name: str, given: Mapping[str, Any]) -> Metrics:
    algorithm = algorithms.find(name)
    options = resolve(algorithm.options_class, with_stored(algorithm.options_class, given))
    if options.dry_run:
        from align.trainers.memory import Planner

        planner = Planner(options)
        needed = planner.best_fit()
        say(planner.describe(needed), result=True)
        return {"bytes": needed.total, "parts": needed.parts, "host_bytes": needed.host, "disk_bytes": needed.disk}
    return runs.run(algorithm.trainer_class, with_epochs_as_steps(options), review)


def train_agent(algorithm: str | None = None, **options: Any) -> Metrics:
    """Train a classic agent. See `align.options.AgentOptions`."""
    from align.agents import make_agent

    if processes.count() > 1:
        raise UserError("An agent trains in one process. Start it without torchrun.")
    if algorithm:
        options["algorithm"] = algorithm
    return runs.run(make_agent, resolve(AgentOptions, with_stored(AgentOptions, options)), review)
