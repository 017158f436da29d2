"""Pictures of GridWorld."""

from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw

if TYPE_CHECKING:
    from align.envs.gridworld import GridWorld

CELL = 96
INK, FLOOR, WALL, GOAL, AGENT = "#1f2937", "#f8fafc", "#475569", "#86efac", "#2563eb"
LOW, HIGH = np.array([254, 215, 170]), np.array([191, 219, 254])  # the colours of the worst and the best value


def draw_grid(world: "GridWorld", values: Any = None, actions: Any = None) -> Image.Image:
    """Draw the grid with the agent on it or, given them, with each state's value and the arrow of its action."""
    image = Image.new("RGB", (world.size * CELL + 1,) * 2)
    pen = ImageDraw.Draw(image)
    floor = [state for state in range(world.goal) if state not in world.walls]
    for state in range(world.size**2):
        corner = np.array([state % world.size, state // world.size]) * CELL
        centre = corner + CELL // 2
        colour = FLOOR if state in floor else WALL
        if state == world.goal:
            colour = GOAL
        if values is not None and state in floor:
            share = (values[state] - values[floor].min()) / (np.ptp(values[floor]) or 1.0)
            colour = "#{:02x}{:02x}{:02x}".format(*(LOW + share * (HIGH - LOW)).astype(int))
        pen.rectangle([*corner, *(corner + CELL)], fill=colour, outline=INK)
        if state == world.goal:
            pen.text(tuple(centre), "goal", fill=INK, anchor="mm", font_size=20)
        if values is not None and state in floor:
            pen.text((centre[0], centre[1] + 30), f"{values[state]:.2f}", fill=INK, anchor="mm", font_size=16)
            _arrow(pen, centre - (0, 10), int(actions[state]))
        if values is None and state == world.state:
            pen.circle(tuple(centre), CELL // 4, fill=AGENT)
    return image


def _arrow(pen: ImageDraw.ImageDraw, centre: Any, action: int) -> None:
    angle = action * np.pi / 2  # clockwise from up
    forward, side = np.array([np.sin(angle), -np.cos(angle)]), np.array([np.cos(angle), np.sin(angle)])
    pen.line([*(centre - 18 * forward), *(centre + 6 * forward)], fill=INK, width=4)
    pen.polygon(
        [
            tuple(centre + 20 * forward),
            tuple(centre + 4 * forward + 10 * side),
            tuple(centre + 4 * forward - 10 * side),
        ],
        fill=INK,
    )
