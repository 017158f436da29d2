"""Small environments whose exact answers are known. Importing this package registers them with Gymnasium."""

import gymnasium

from align.envs.bandit import Bandit
from align.envs.exact import MDP
from align.envs.gridworld import GridWorld

__all__ = ["MDP", "Bandit", "GridWorld"]

gymnasium.register("align/Bandit-v0", "align.envs:Bandit")
gymnasium.register("align/GridWorld-v0", "align.envs:GridWorld", max_episode_steps=100)
gymnasium.register("align/PixelGridWorld-v0", "align.envs:GridWorld", max_episode_steps=100, kwargs={"pixels": True})
