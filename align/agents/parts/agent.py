"""What makes an algorithm a `Learner`: counting steps, seeding, evaluating, saving and loading."""

import math
import statistics
from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from align import rl
from align.agents.parts.environments import Environments, Transitions
from align.agents.parts.fused import fuse
from align.agents.parts.spaces import is_atari
from align.errors import UserError
from align.options import AgentOptions, as_recipe
from align.records import Metrics
from align.system.files import share_weights_like, to_json
from align.system.functions import executing_files_once
from align.system.hardware import pick_device, threads
from align.system.seeds import generator, seeded_torch

FORMAT = 1
MAX_ONE_THREAD_WORK = 2**23  # multiplications in a layer for a batch, up to which a second thread only slows it
EVAL_ENVS = 20  # the most episodes that are evaluated side by side
SCREENING_EPISODES = 10  # that must reach --stop-at before the full number is played
MAX_EVAL_EPISODE_STEPS = 2_000  # where an environment has no limit of its own

# A part is saved under its attribute's name, except for these.
CHECKPOINT_KEYS = {"optimiser": "descent", "actor_optimiser": "actor_descent", "critic_optimiser": "critic_descent"}

Options = TypeVar("Options", bound=AgentOptions)


class Agent(nn.Module, ABC, Generic[Options]):
    """Everything learned is a parameter or a buffer, so target networks and normalisers are saved with the rest."""

    floor = -math.inf

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.device = pick_device(options.device)
        env_count = min(getattr(options, "envs", 1), options.steps)
        self.envs = Environments(options, env_count)
        self.spaces = self.envs.spaces
        self.done = 0
        self.steps = options.steps // env_count * env_count
        self.schedule = rl.Schedule(options.steps)
        self.eval_every = options.eval_every or max(self.steps // 10, 1000)
        self.inputs: dict[str, str] = {}
        self.facts: Metrics = {"observations": str(self.spaces.observation), "actions": str(self.spaces.action)}
        with seeded_torch(options.seed), executing_files_once():
            self.build()
        fuse(self, self.differentiated_twice())
        self.to(self.device)
        batch_size = getattr(options, "batch_size", 64)
        is_small = all(weight.numel() * batch_size <= MAX_ONE_THREAD_WORK for weight in self.parameters())
        self._threads = 1 if is_small else None

    @abstractmethod
    def build(self) -> None:
        """Make the tables or networks, and their optimisers."""

    @abstractmethod
    def learn(self) -> Metrics:
        """Act for a rollout or an episode, and learn from it."""

    @abstractmethod
    def best_actions(self, observations: Tensor) -> Tensor:
        """Return the greedy actions, which the agent takes when it is not exploring."""

    @abstractmethod
    def values(self, observations: Tensor) -> Tensor:
        """Return the agent's estimate of each state's value."""

    def differentiated_twice(self) -> list[nn.Module]:
        """Return the networks of which the algorithm takes second derivatives."""
        return []

    def step(self) -> Metrics:
        """Learn once. Random draws are keyed by the steps done, so a resumed run repeats an unbroken one."""
        if self.done >= self.steps:
            raise UserError(f"The agent has taken all of its {self.steps:,} steps.")
        self.random = generator(self.options.seed, "agent", self.done)
        with seeded_torch(int(self.random.integers(2**63)), self.device), threads(self._threads):
            metrics = self.learn()
        if self.envs.finished:
            returns, lengths = zip(*self.envs.finished, strict=True)
            metrics |= {
                "return": statistics.fmean(returns),
                "length": statistics.fmean(lengths),
                "episodes": len(returns),
            }
            self.envs.finished.clear()
        return metrics

    def validate(self) -> Metrics:
        """Score the agent by its mean return. One that reaches --stop-at ends the run, and outranks earlier steps."""
        target, episodes = self.options.stop_at, self.options.eval_episodes
        if target is None:
            return self._validate_on_fixed_episodes()
        metrics = _scored(self.play(min(SCREENING_EPISODES, episodes), f"screening {self.done}"))
        if metrics["return"] >= target:
            metrics = _scored(self.play(episodes, f"trial {self.done}"))
        if metrics["return"] >= target:
            self.steps = self.done
            metrics |= {"score": math.inf, "stopped": f"the return reached --stop-at {target:g}"}
        return metrics

    def validate_start(self) -> Metrics:
        return self._validate_on_fixed_episodes()

    def _validate_on_fixed_episodes(self) -> Metrics:
        return _scored(self.play(min(EVAL_ENVS, self.options.eval_episodes), "selection"))

    def preview(self) -> list[Metrics]:
        return []

    def conclude(self) -> Metrics:
        return self.evaluate()

    @property
    def resolved(self) -> Metrics:
        return {"eval_every": self.eval_every}

    @property
    def rate_factor(self) -> float:
        """The factor by which the schedule multiplies the learning rate now."""
        return self.schedule.share(self.done - 1) if getattr(self.options, "decay", True) else 1.0

    def interact(self, actions: Any, running: Any = None) -> Transitions:
        """Step the training environments, and count the steps."""
        self.done += len(actions) if running is None else int(np.count_nonzero(running))
        return self.envs.step(actions, running)

    def tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    @torch.no_grad()
    def act(self, observation: Any) -> Any:
        """Return the greedy action for one of the environment's own observations, in the environment's own terms."""
        batch = self.tensor(self.spaces.from_env(observation)[None])
        return self.spaces.to_env(self.best_actions(batch)[0].cpu().numpy())

    @torch.no_grad()
    def play(self, episodes: int, purpose: str = "evaluation") -> list[float]:
        """Play greedily, and return each episode's return. `purpose` selects the episodes' seeds.

        Each environment plays a set number of episodes, because taking the first to end would favour short ones.
        """
        env_count = min(episodes, EVAL_ENVS)
        spec = self.envs.envs[0].spec
        has_time_limit = (spec and spec.max_episode_steps) or is_atari(self.options.env)
        limit = {} if has_time_limit else {"max_episode_steps": MAX_EVAL_EPISODE_STEPS}
        with closing(Environments(self.options, env_count, purpose, **limit)) as envs:
            episodes_left = np.array([len(part) for part in np.array_split(range(episodes), env_count)])
            while episodes_left.any():
                actions = self.best_actions(self.tensor(envs.observations)).cpu().numpy()
                step = envs.step(actions, running=episodes_left > 0)
                episodes_left -= step.terminated | step.truncated
            return [episode.total_reward for episode in envs.finished]

    def evaluate(self) -> Metrics:
        returns = self.play(self.options.eval_episodes)
        return {
            "return": statistics.fmean(returns),
            "return_spread": statistics.pstdev(returns),
            "episodes": len(returns),
        }

    def _stateful(self) -> dict[str, Any]:
        """Return the parts that are not modules but have a state, such as the replay buffer, by checkpoint key."""
        parts = {name: part for name, part in vars(self).items() if hasattr(part, "load_state_dict")}
        return {CHECKPOINT_KEYS.get(name, name): part for name, part in parts.items()}

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        parts = {name: part.state_dict() for name, part in self._stateful().items()}
        progress = {"done": self.done, "schedule": asdict(self.schedule)}
        return progress | {"weights": self.weights(), **parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        self.done = state["done"]
        self.schedule = rl.Schedule(**state["schedule"]).extended(self.done, self.options.steps)
        self.load_weights(state["weights"])
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def export(self, folder: Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(self.weights(), folder / "agent.safetensors")
        description = {"format": FORMAT, "options": as_recipe(self.options)}
        (folder / "agent.json").write_text(to_json(description, indent=2), encoding="utf-8")
        share_weights_like(folder / "agent.json")

    def exported_weights(self, folder: Path) -> dict[str, Tensor]:
        return safetensors.torch.load_file(folder / "agent.safetensors")

    def weights(self) -> dict[str, Tensor]:
        return super().state_dict()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        super().load_state_dict(weights)


def _scored(returns: list[float]) -> Metrics:
    """Return the validation metrics of some episodes."""
    mean = statistics.fmean(returns)
    error = rl.standard_error(torch.tensor(returns, dtype=torch.float64), range(len(returns)))
    return {"score": mean, "return": mean, "return_error": error}
