"""Making a Gymnasium environment, and translating its observations and actions to and from an agent's."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

import align.envs  # noqa: F401  (registers ours)
from align.errors import UserError, first_line
from align.options.agents import AGENTS, Actions, AgentOptions

FRAME = (84, 84)
STACK = 4  # frames in an observation
# The package to install, by a word in the error that its absence causes.
EXTRAS = {
    "box2d": "gymnasium[box2d]",
    "ale_py": "gymnasium[atari]",
    "cv2": "opencv-python-headless",
    "opencv": "opencv-python-headless",
    "pygame": "gymnasium[classic-control]",
}


def make_env(options: AgentOptions, **keywords: Any) -> gymnasium.Env[Any, Any]:
    """Make the environment. Pictures become stacks of four 84x84 grey frames, as in Mnih et al. 2015."""
    keywords = options.env_options | keywords
    try:
        if is_atari(options.env):
            env = gymnasium.make(options.env, **{"frameskip": 1, **keywords})
            return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), STACK)
        env = gymnasium.make(options.env, **{"disable_env_checker": True, **keywords})
        if not _is_picture(env.observation_space):
            return env
        if len(env.observation_space.shape or ()) == 3:
            env = wrappers.GrayscaleObservation(env)
        if env.observation_space.shape != FRAME:
            env = wrappers.ResizeObservation(env, FRAME)
        return wrappers.FrameStackObservation(env, STACK)
    except Exception as error:  # an environment's constructor can fail in any way
        raise UserError(f"--env {options.env}: {explain(error)}") from error


def explain(error: Exception) -> str:
    """Return one line that says why an environment failed, or which package it lacks."""
    if isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
        for word, package in EXTRAS.items():
            if word in str(error).lower():
                return f'it needs another package: pip install "{package}"'
    return first_line(error).partition(" was raised from the environment creator")[0]


def is_atari(name: str) -> bool:
    """Return whether this is an Atari game. Where it may be, ALE is imported, which registers its games."""
    looks_like_atari = name.startswith("ALE/") or "NoFrameskip" in name
    if looks_like_atari or (name not in gymnasium.registry and find_spec("ale_py")):
        import_module("ale_py")
    return name in gymnasium.registry and "ale_py" in str(gymnasium.registry[name].entry_point)


def _is_bounded_box(space: gymnasium.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()


def _is_picture(space: gymnasium.Space[Any]) -> bool:
    shape = space.shape or ()
    is_grey_or_rgb = len(shape) >= 2 and shape[2:] in ((), (3,))
    return space.dtype == np.uint8 and is_grey_or_rgb and min(shape[:2]) >= 32


class Spaces:
    """An agent sees flat floats, or a stack of frames as bytes. It acts by an index from 0, or numbers in [-1, 1]."""

    def __init__(self, env: gymnasium.Env[Any, Any], options: AgentOptions) -> None:
        self.observation: Any = env.observation_space
        self.action: Any = env.action_space
        self.pixels = self.observation.shape == (STACK, *FRAME) and self.observation.dtype == np.uint8
        parts: Any = self.observation.spaces if isinstance(self.observation, spaces.Tuple) else [self.observation]
        # Where states can be numbered, each part's size. An observation is then the parts one-hot, side by side.
        is_tabular = all(isinstance(part, spaces.Discrete) for part in parts)
        self.table_shape = [int(part.n) for part in parts] if is_tabular else None
        self._is_box = isinstance(self.observation, spaces.Box)
        self.discrete = isinstance(self.action, spaces.Discrete)
        if not self.observation.is_np_flattenable:
            raise UserError(f"{options.env}'s observations, {self.observation}, have no fixed size.")
        if not self.discrete and not _is_bounded_box(self.action):
            raise UserError(f"{options.env}'s actions are {self.action}. The agents take Discrete or a bounded Box.")
        kind: Actions = "discrete" if self.discrete else "continuous"
        if kind not in options.actions:
            fitting = ", ".join(name for name, agent in AGENTS.items() if kind in agent.actions)
            raise UserError(
                f"{options.env} has {kind} actions, which {options.algorithm} cannot take. These can: {fitting}."
            )
        self.shape: tuple[int, ...] = (STACK, *FRAME) if self.pixels else (spaces.flatdim(self.observation),)
        self.actions = spaces.flatdim(self.action)  # how many there are, or how many numbers make one

    def from_env(self, observation: Any) -> Any:
        """Translate the environment's observation into the agent's."""
        if self.pixels:
            return observation
        flat = observation if self._is_box else spaces.flatten(self.observation, observation)
        return np.asarray(flat, dtype=np.float32).reshape(-1)

    def to_env(self, action: Any) -> Any:
        """Translate the agent's action into the environment's."""
        if self.discrete:
            return int(action) + int(self.action.start)
        low, high = self.action.low, self.action.high
        fraction = (np.reshape(action, low.shape) + 1) / 2
        return (low + fraction * (high - low)).astype(low.dtype).clip(low, high)
