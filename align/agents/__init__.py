"""A file for each classic algorithm, from the bandit to SAC. Each is a `Learner`, which a loop of your own can step."""

import json
import os
from pathlib import Path
from typing import Any

from align.agents.a2c import A2C
from align.agents.actor_critic import ActorCritic
from align.agents.bandit import EpsilonGreedy
from align.agents.ddpg import DDPG
from align.agents.dqn import DQN
from align.agents.parts.agent import FORMAT, Agent
from align.agents.ppo import PPO
from align.agents.q_learning import QLearning
from align.agents.reinforce import Reinforce
from align.agents.sac import SAC
from align.agents.td3 import TD3
from align.agents.trpo import TRPO
from align.errors import UserError, first_line, refuse_newer_format
from align.options import AgentOptions, resolve
from align.options.stored import stage_of_chain

__all__ = ["Agent", "load_agent", "make_agent"]

ALGORITHMS: dict[str, type[Agent[Any]]] = {
    "bandit": EpsilonGreedy,
    "q-learning": QLearning,
    "dqn": DQN,
    "reinforce": Reinforce,
    "actor-critic": ActorCritic,
    "a2c": A2C,
    "trpo": TRPO,
    "ppo": PPO,
    "ddpg": DDPG,
    "td3": TD3,
    "sac": SAC,
}
OPTIONS_NOT_LOADED = ("command", "loss", "advantage")


def make_agent(options: AgentOptions) -> Agent[Any]:
    return ALGORITHMS[options.algorithm](options)


def load_agent(run: str | os.PathLike[str], **changes: Any) -> Agent[Any]:
    """Load a trained agent from its run folder onto the CPU, without the user's functions that it was trained with."""
    run = stage_of_chain(os.fspath(run))
    folder = Path(run) / "model" if (Path(run) / "model").is_dir() else Path(run)
    if not (folder / "agent.json").is_file():
        raise UserError(f"{run} is not the folder of a finished align agent run.")
    try:
        saved = json.loads((folder / "agent.json").read_bytes())
        refuse_newer_format(run, saved["format"], FORMAT)
        options = {name: value for name, value in saved["options"].items() if name not in OPTIONS_NOT_LOADED}
        if ":" in options["env"] and "env" not in changes:
            raise UserError(f"Its environment would import a module. If you trust that: --env {options['env']}")
        agent = make_agent(resolve(AgentOptions, options | {"device": "cpu", "tuned": False} | changes))
        agent.load_weights(agent.exported_weights(folder))
    except UserError:
        raise
    except Exception as error:  # whatever a damaged file makes its reader raise
        raise UserError(f"{folder} is damaged: {first_line(error)}") from error
    return agent
