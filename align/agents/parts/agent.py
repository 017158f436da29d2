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
from align.agents.parts.spaces import is_atari
from align.errors import UserError
from align.options import AgentOptions, as_recipe
from align.records import Metrics
from align.system.files import share_weights_like, to_json
from align.system.hardware import pick_device, threads
from align.system.seeds import generator, seeded_torch

FORMAT = 1
ONE_THREAD = 2**23  # multiplications in a layer, for a batch: with no more, a second thread costs more than it saves
SIDE_BY_SIDE = 20  # episodes, in evaluation
LONGEST_EPISODE = 2_000  # steps in evaluation, where an environment has no limit of its own

Kind = TypeVar("Kind", bound=AgentOptions)


class Agent(nn.Module, ABC, Generic[Kind]):
    """Everything learned is a parameter or a buffer, so target networks and normalisers are saved with the rest."""

    floor = -math.inf

    def __init__(self, options: Kind) -> None:
        super().__init__()
        self.options, self.device = options, pick_device(options.device)
        count = min(getattr(options, "envs", 1), options.steps)
        self.envs = Environments(options, count)
        self.spaces = self.envs.spaces
        self.done, self.steps = 0, options.steps // count * count
        self.schedule = rl.Schedule(options.steps)
        self.eval_every, self.inputs = options.eval_every or max(self.steps // 10, 1000), dict[str, str]()
        self.facts: Metrics = {"observations": str(self.spaces.observation), "actions": str(self.spaces.action)}
        with seeded_torch(options.seed):
            self.build()
        self.to(self.device)
        rows = getattr(options, "batch_size", 64)
        self._threads = None if any(weight.numel() * rows > ONE_THREAD for weight in self.parameters()) else 1

    @abstractmethod
    def build(self) -> None:
        """Make the tables or networks, and their optimisers."""

    @abstractmethod
    def learn(self) -> Metrics:
        """Act for a rollout or an episode, and learn from it."""

    @abstractmethod
    def best_actions(self, observations: Tensor) -> Tensor:
        """What the agent would do if it were not exploring."""

    @abstractmethod
    def values(self, observations: Tensor) -> Tensor:
        """What the agent thinks these states are worth."""

    def step(self) -> Metrics:
        """Random draws are keyed by the steps done, so a resumed run repeats an unbroken one."""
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
        """A step that passes --stop-at is the best, whatever fewer episodes said of the earlier ones."""
        target, episodes = self.options.stop_at, self.options.eval_episodes
        if target is None:
            found = statistics.fmean(self.play(min(SIDE_BY_SIDE, episodes), "selection"))
            return {"score": found, "return": found}
        found = statistics.fmean(self.play(min(10, episodes), f"screening {self.done}"))  # most trials fail
        if found >= target and (found := statistics.fmean(self.play(episodes, f"trial {self.done}"))) >= target:
            self.steps = self.done
            return {"score": math.inf, "return": found, "stopped": f"the return reached --stop-at {target:g}"}
        return {"score": found, "return": found}

    @property
    def resolved(self) -> Metrics:
        return {"eval_every": self.eval_every}

    @property
    def share(self) -> float:
        """How much of the full rate is left."""
        return self.schedule.share(self.done - 1) if getattr(self.options, "decay", True) else 1.0

    def interact(self, actions: Any, running: Any = None) -> Transitions:
        self.done += len(actions) if running is None else int(np.count_nonzero(running))
        return self.envs.step(actions, running)

    def tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    @torch.no_grad()
    def act(self, observation: Any) -> Any:
        """The best action for one of the environment's own observations, in the environment's own terms."""
        return self.spaces.act(self.best_actions(self.tensor(self.spaces.observe(observation)[None]))[0].cpu().numpy())

    @torch.no_grad()
    def play(self, episodes: int, purpose: str = "evaluation") -> list[float]:
        """Each environment plays a set number of episodes: taking the first to end would favour short ones."""
        count = min(episodes, SIDE_BY_SIDE)
        spec = self.envs.envs[0].spec
        endless = not (spec and spec.max_episode_steps) and not is_atari(self.options.env)
        limit = {"max_episode_steps": LONGEST_EPISODE} if endless else {}
        with closing(Environments(self.options, count, purpose, **limit)) as envs:
            left = np.array([len(share) for share in np.array_split(range(episodes), count)])
            while left.any():
                step = envs.step(self.best_actions(self.tensor(envs.observations)).cpu().numpy(), left > 0)
                left -= step.terminated | step.truncated
            return [total for total, _ in envs.finished]

    def evaluate(self) -> Metrics:
        returns = self.play(self.options.eval_episodes)
        return {
            "return": statistics.fmean(returns),
            "return_spread": statistics.pstdev(returns),
            "episodes": len(returns),
        }

    def _stateful(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if hasattr(part, "load_state_dict")}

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
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(self.weights(), folder / "agent.safetensors")
        description = {"format": FORMAT, "options": as_recipe(self.options)}
        (folder / "agent.json").write_text(to_json(description, indent=2), encoding="utf-8")
        share_weights_like(folder / "agent.json")

    def weights(self) -> dict[str, Tensor]:
        return super().state_dict()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        super().load_state_dict(weights)
