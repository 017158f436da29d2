"""GridWorld: walk from the top left corner to the bottom right, at a cost of 1 a step."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left
PIXELS = 84
MAX_SIZE = 42  # a cell is still two pixels wide
WALL, GOAL, AGENT = 85, 170, 255  # shades of grey, on a black floor


class GridWorld(gymnasium.Env[Any, Any]):
    """A state is row * size + column. A move into a wall or off the grid stays put.

    `walls` are [row, column] cells. With the chance `slip`, a random move replaces the chosen one. With `pixels`, an
    observation is an 84x84 grey picture. `P` is the exact model, in the form that Gymnasium's toy environments use.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        size: int = 4,
        walls: Sequence[Sequence[int]] = (),
        slip: float = 0.0,
        pixels: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if not 2 <= size <= MAX_SIZE or not 0 <= slip <= 1:
            raise ValueError(f"size must be from 2 to {MAX_SIZE}, and slip from 0 to 1")
        if not all(len(cell) == 2 and 0 <= min(cell) <= max(cell) < size for cell in walls):
            raise ValueError(f"each wall must be [row, column], both from 0 to {size - 1}")
        self.size = size
        self.pixels = pixels
        self.render_mode = render_mode
        self.walls = {row * size + column for row, column in walls}
        self.goal = size * size - 1
        self.state = 0
        reached: set[int] = set()
        frontier = {0} - self.walls
        while frontier:
            reached |= frontier
            frontier = {self._moved(state, move) for state in frontier for move in range(4)} - reached
        if self.goal not in reached:
            raise ValueError("the walls leave no path from the start to the goal")
        states = range(size * size)
        self.P = {state: {action: self._outcomes(state, action, slip) for action in range(4)} for state in states}
        self.initial_state_distrib = (np.array(states) == 0).astype(float)
        self.action_space = gymnasium.spaces.Discrete(4)
        picture = gymnasium.spaces.Box(0, 255, (PIXELS, PIXELS), np.uint8)
        self.observation_space = picture if pixels else gymnasium.spaces.Discrete(size * size)

    def _moved(self, state: int, move: int) -> int:
        row, column = state // self.size + MOVES[move][0], state % self.size + MOVES[move][1]
        inside = 0 <= row < self.size and 0 <= column < self.size
        return row * self.size + column if inside and row * self.size + column not in self.walls else state

    def _outcomes(self, state: int, action: int, slip: float) -> list[tuple[float, int, float, bool]]:
        if state == self.goal or state in self.walls:
            return [(1.0, state, 0.0, True)]
        chances = dict.fromkeys(range(4), slip / 4)
        chances[action] += 1 - slip
        reached = [(chance, self._moved(state, move)) for move, chance in chances.items() if chance]
        return [(chance, next_state, -1.0, next_state == self.goal) for chance, next_state in reached]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 0
        return self.observe(self.state), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        outcomes = self.P[self.state][int(action)]
        pick = self.np_random.choice(len(outcomes), p=[chance for chance, *_ in outcomes]) if outcomes[1:] else 0
        _, self.state, reward, terminated = outcomes[pick]
        return self.observe(self.state), reward, terminated, False, {}

    def observe(self, state: int) -> Any:
        if not self.pixels:
            return state
        cells = np.zeros(self.size**2, np.uint8)
        cells[list(self.walls)] = WALL
        cells[self.goal] = GOAL
        cells[state] = AGENT
        line = np.arange(PIXELS) * self.size // PIXELS
        return cells.reshape(self.size, self.size)[line[:, None], line]

    def render(self) -> Any:
        from align.envs.drawing import draw_grid

        return np.asarray(draw_grid(self)) if self.render_mode else None
