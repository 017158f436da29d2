"""Bringing what an earlier release stored up to today's run format.

The rules and numbers here say what old folders meant. They are frozen: they must not follow today's defaults.
"""

from collections.abc import Mapping
from datetime import date
from typing import Any

from align.records import Metrics

RUN_FORMAT = 2

_OFFLINE = ("sft", "reward", "dpo")
_ONLINE = ("ppo", "grpo", "rloo")
_FEWEST_STEPS_BETWEEN_EVALUATIONS = {"agent": 1000, "ppo": 10, "grpo": 10, "rloo": 10}


def migrate(summary: Metrics, last_begun: date) -> Metrics:
    """Write in what a format 1 summary left unsaid, apart from `model_dependent_options`.

    `last_begun` is the day on which the run was last started. Format 1 stored no date, and resumed a run with a dated
    template only on the day that it began. What the migration cannot be sure of is listed as `may_change`.
    """
    if summary["format"] != 1:
        return summary
    options = migrate_recipe(summary["options"])
    may_change = []
    command = options["command"]
    if command in (*_OFFLINE, *_ONLINE):
        options["steps"] = options["steps"] or summary["planned_steps"]
        options["template_date"] = last_begun.isoformat()
        may_change.append("template_date")
    if command != "run":
        fewest = _FEWEST_STEPS_BETWEEN_EVALUATIONS.get(command, 50)
        options["eval_every"] = options["eval_every"] or max(summary["planned_steps"] // 10, fewest)
    rewritten = ("value_coef", "max_update_kl")  # the same command may still give the value that had no effect
    may_change += [name for name in rewritten if options.get(name) != summary["options"].get(name)]
    return summary | {"format": RUN_FORMAT, "migrated_from": 1, "options": options, "may_change": may_change}


def migrate_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return today's options for those of a format 1 run. Its recipe.yaml gives numbers as text."""
    options = dict(recipe)
    if options.get("command") in _OFFLINE:
        options.setdefault("epochs", None if options.get("steps") else 1.0)
    if options.get("command") in (*_OFFLINE, *_ONLINE):
        options.setdefault("load_in_4bit", False)
        options.setdefault("max_memory", None)
    if options.get("command") in (*_OFFLINE, *_ONLINE, "agent"):
        options.setdefault("keep_checkpoint", True)
    if options.get("command") == "dpo":
        options.setdefault("nll_coef", 0.0)
    if options.get("command") in _ONLINE:
        if str(options.get("kl_budget")) == "100.0":  # the default, which stopped healthy runs with long replies
            options["kl_budget"] = None
            options.setdefault("token_kl_budget", 4.0)
        options.setdefault("token_kl_budget", None)  # the user chose a budget, or chose to have none
        if str(options.get("epochs")) == str(options.get("minibatches")) == "1":
            options["max_update_kl"] = None  # it never acted on a rollout's only update
    if options.get("command") == "ppo" and str(options.get("value_coef")) != "0.0":
        options["value_coef"] = 1.0  # the critic's Adam cancelled any other weight
    return options


def model_dependent_options(options: Mapping[str, Any], weights: int, context: int) -> dict[str, Any]:
    """Return the learning rate and length limit of a format 1 run whose model has this size and context."""
    rate = 1e-5 if options["command"] == "dpo" else 5e-5
    rate *= min(1.0, 140e6 / weights)
    if options["lora_rank"]:
        rate *= 10
    length = 512 + options["max_new_tokens"] if options["command"] in _ONLINE else 1024
    return {
        "learning_rate": options["learning_rate"] or rate,
        "max_length": options["max_length"] or min(context, length),
    }
