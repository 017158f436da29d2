"""The properties that train: the real PPOs run with the functions, several updates a rollout so that clipping acts."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from align.agents import make_agent
from align.checks.verdict import require
from align.envs import MDP
from align.errors import UserError
from align.options import AgentOptions, CheckOptions, PPOOptions, resolve
from align.runs.loop import validation_is_due

FAST = {"tuned": False, "horizon": 32, "epochs": 8, "minibatches": 1}


def _functions(given: dict[str, Any]) -> dict[str, Any]:
    options = resolve(CheckOptions, given)
    return {name: getattr(options, name) for name in ("loss", "advantage", "settings", "seed")}


def finish(learner: Any) -> Any:
    """Train to the end with no folder. It is validated only where that can stop it."""
    while learner.done < learner.steps:
        before = learner.done
        learner.step()
        if getattr(learner.options, "stop_at", None) and validation_is_due(learner, before):
            learner.validate()
    return learner


def _train(learner: Any) -> Any:
    try:
        return finish(learner)
    except UserError as error:  # the functions ran on a small batch, so this is their result, not a slip in a call
        raise AssertionError(f"training stopped: {error}") from error


def _trained_and_best_value(given: dict[str, Any], **options: Any) -> tuple[float, float]:
    """Train PPO. Return the exact value of the start under its policy, and under the best policy."""
    agent = _train(make_agent(resolve(AgentOptions, {"algorithm": "ppo"} | FAST | options | _functions(given))))
    mdp = MDP.of(agent.envs.envs[0], agent.options.gamma)
    with torch.no_grad():
        policy = agent.network.policy(torch.eye(len(mdp.start))).probs.double().numpy()
    values = mdp.values(policy / np.sum(policy, 1, keepdims=True))
    return float(mdp.start @ values), float(mdp.start @ mdp.value_iteration())


def bandit(**given: Any) -> str:
    """PPO settles on the better of two noisy arms."""
    share, _ = _trained_and_best_value(given, env="Bandit", steps=6144, learning_rate=0.01)  # the arms pay 0 and 1
    require(share >= 0.98, f"the better arm is pulled {share:.1%} of the time, not 98% or more")
    return f"the better arm is pulled {share:.1%} of the time"


def gridworld(**given: Any) -> str:
    """PPO's policy comes within 2% of the value that value iteration finds."""
    value, best = _trained_and_best_value(given, env="GridWorld", steps=10_240, learning_rate=3e-3)
    figures = f"the start is worth {value:.3f} under the policy, and {best:.3f} at best"
    require(best - value <= 0.02 * abs(best), figures)
    return figures


def token_game(**given: Any) -> str:
    """The language model's PPO ends within a total variation of 0.02 of the exact optimum."""
    from align.checks.game import TokenGame  # Transformers takes seconds to load
    from align.trainers import PPOTrainer

    functions = _functions(given)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        game = TokenGame(Path(folder), functions["seed"])
        distance = game.distance(_train(PPOTrainer(resolve(PPOOptions, game.options() | functions))))
    figures = f"the policy ends {distance:.4f} from the optimum in total variation"
    require(distance <= 0.02, f"{figures}, not within 0.02")
    return figures


def cartpole(**given: Any) -> str:
    """PPO balances CartPole-v1, for a mean return of 475 over 100 episodes, within 100,000 steps."""
    options = {"algorithm": "ppo", "env": "CartPole-v1", "stop_at": 495, "eval_every": 5000} | _functions(given)
    agent = _train(make_agent(resolve(AgentOptions, options)))
    mean = agent.evaluate()["return"]
    figures = f"the mean return is {mean:.0f} after {agent.done:,} steps"
    require(mean >= 475, f"{figures}, not 475 or more")
    return figures
