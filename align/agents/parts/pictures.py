"""Pictures of a trained agent."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from align.agents.parts.agent import Agent
from align.agents.parts.spaces import STACK, explain, make_env
from align.envs import GridWorld
from align.envs.drawing import draw_grid
from align.errors import UserError
from align.system.files import replacing

MAX_FRAMES = 1000


@torch.no_grad()
def save_values(agent: Agent[Any], path: Path) -> None:
    """Draw GridWorld with the agent's own estimate of each state's value, and its action there."""
    world = agent.envs.envs[0].unwrapped
    if not isinstance(world, GridWorld):
        raise UserError(f"Only GridWorld's values can be drawn, and this agent is for {agent.options.env}.")
    views = [world.observe(state) for state in range(world.size**2)]
    if world.pixels:
        views = [[frame] * STACK for frame in views]
    observations = agent.tensor(np.array([agent.spaces.from_env(view) for view in views]))
    image = draw_grid(world, agent.values(observations).cpu().numpy(), agent.best_actions(observations).cpu().numpy())
    with replacing(path) as draft:
        image.save(draft, "PNG")


def save_episode(agent: Agent[Any], path: Path) -> None:
    """Write a GIF of one episode, or of its first thousand steps."""
    if "rgb_array" not in agent.envs.envs[0].metadata.get("render_modes", ()):
        raise UserError(f"{agent.options.env} cannot draw itself, so there is no GIF to make.")
    with closing(make_env(agent.options, render_mode="rgb_array")) as env:

        def frame() -> Image.Image:
            try:
                return Image.fromarray(np.asarray(env.render())).quantize(method=Image.Quantize.FASTOCTREE)
            except Exception as error:
                raise UserError(f"{agent.options.env} cannot draw itself: {explain(error)}") from error

        observation, _ = env.reset(seed=agent.options.seed)
        ended = False
        frames = [frame()]
        while not ended and len(frames) <= MAX_FRAMES:
            observation, _, terminated, truncated, _ = env.step(agent.act(observation))
            ended = terminated or truncated
            frames.append(frame())
        pause = max(20, 1000 // env.metadata.get("render_fps", 30))  # browsers slow down anything under 20 ms
    with replacing(path) as draft:
        frames[0].save(draft, "GIF", save_all=True, append_images=frames[1:], duration=pause, loop=0)
