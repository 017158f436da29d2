"""`align eval`."""

from typing import Any

from align.commands.output import check_file, write_json
from align.errors import UserError
from align.options import EvalOptions, resolve
from align.records import Metrics
from align.stored.runs import is_agent
from align.system.terminal import say


def evaluate(**given: Any) -> Metrics:
    """Return the held-out figures of an agent, a reward model or a policy. See `align.options.EvalOptions`."""
    options = resolve(EvalOptions, given)
    for flag, path in {"--to": options.to, "--picture": options.picture, "--gif": options.gif}.items():
        if path is not None:
            check_file(flag, path, options.overwrite)
    if is_agent(options.model):
        results = _evaluate_agent(options)
    elif options.gif or options.picture:
        raise UserError(f"--gif and --picture are for agents, and {options.model} is not an agent's finished run.")
    else:
        from align.commands.lm_evaluation import evaluate_language_model

        results = evaluate_language_model(options)
    if options.to is not None:
        write_json(options.to, results)
    return results


def _evaluate_agent(options: EvalOptions) -> Metrics:
    from align.agents import load_agent
    from align.agents.parts.pictures import save_episode, save_values

    env = {"env": options.env} if options.env else {}
    agent = load_agent(options.model, seed=options.seed, eval_episodes=options.episodes, **env)
    for path, save in ((options.picture, save_values), (options.gif, save_episode)):
        if path is not None:
            save(agent, path)
            say(f"Wrote {path}")
    return agent.evaluate()
