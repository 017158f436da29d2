"""`align eval`."""

from typing import Any

from align.agents import load_agent
from align.agents.parts.pictures import save_episode, save_values
from align.commands.output import check_file
from align.options import EvalOptions, resolve
from align.records import Metrics
from align.terminal import say


def evaluate(**given: Any) -> Metrics:
    """A trained agent's mean return. See `align.options.EvalOptions`."""
    options = resolve(EvalOptions, given)
    asked = [("--picture", options.picture, save_values), ("--gif", options.gif, save_episode)]
    pictures = [(flag, path, save) for flag, path, save in asked if path is not None]
    for flag, path, _ in pictures:
        check_file(flag, path, options.overwrite)
    agent = load_agent(options.model, seed=options.seed, eval_episodes=options.episodes)
    for _, path, save in pictures:
        save(agent, path)
        say(f"Wrote {path}")
    return agent.evaluate()
