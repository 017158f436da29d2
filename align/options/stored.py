"""Reading a run's summary, and finding the files and models that it names from wherever the run is now."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from align import algorithms
from align.errors import UserError
from align.options.migration import migrate
from align.options.shared import listed
from align.records import Metrics
from align.system.functions import BUILT_IN

INPUTS = ("model", "reward", "data", "eval_data", "loss", "advantage", "judge", "reference")
SETTINGS_FILE = "align.json"  # beside a model. Beside an adapter, it also says which weights that was trained on
IN_4BIT = "load_in_4bit"  # and by this key, whether they were quantised


def find_summary(run: str | os.PathLike[str]) -> Metrics | None:
    """Return the summary that align wrote in this folder, if it did. An earlier format is migrated."""
    try:
        summary = json.loads(Path(run, "summary.json").read_bytes())
        if not (summary["options"]["command"] and isinstance(summary["format"], int)):
            return None
        recipe = Path(run, "recipe.yaml")  # it is written each time that the run starts
        return migrate(summary, date.fromtimestamp(recipe.stat().st_mtime) if recipe.exists() else date.today())
    except (OSError, ValueError, KeyError, TypeError):
        return None


def product_folder(run: Path) -> Path:
    """Return where a run keeps what it made: `model/`, or `adapter/` if it trained on 4-bit weights."""
    record = run / "adapter" / SETTINGS_FILE
    with suppress(OSError, ValueError, AttributeError):
        if json.loads(record.read_bytes()).get(IN_4BIT):
            return record.parent
    return run / "model"


def selector(name: str) -> str:
    """Return the `:function` or `:split` that ends a name, or nothing. One letter before a colon is a drive."""
    found = re.search(r"(?<=..):[\w.-]+$", name)
    return found[0] if found else ""


def places(options: Mapping[str, Any], run: Path) -> dict[str, str]:
    """Return the path from the run folder to each input that is named by a relative path."""
    groups = (options, *options.get("stages", {}).values())
    names = [name for group in groups for option in INPUTS for name in listed(group.get(option))]
    paths = [Path(name.removesuffix(selector(name))) for name in names]
    relative = [path for path in paths if not path.is_absolute() and os.path.exists(path)]  # noqa: PTH110
    try:
        return {str(path): os.path.relpath(path.resolve(), run.resolve()) for path in relative}
    except ValueError:  # the run is on another drive
        return {}


def whereabouts(name: str, summary: Metrics, run: Path) -> list[str]:
    """Return the names under which a run's input may be found now, likeliest first. The last is the stored one.

    The working directory may be another, and the run may have been copied or moved together with its input.
    """
    if name.lower() in ("none", "ipo") or name.lower().startswith(BUILT_IN):  # these are words, not places
        return [name]
    path = Path(name.removesuffix(selector(name)))
    out = Path(summary["options"]["out"])
    way = summary.get("places", {}).get(str(path))
    if way is None and path.is_absolute() == out.is_absolute() and path.drive == out.drive:
        way = os.path.relpath(path, out)
    beside_the_run = (run / way).resolve() if way else None
    if beside_the_run is None or beside_the_run == path.resolve() or not os.path.exists(beside_the_run):  # noqa: PTH110
        return [name]
    return [f"{beside_the_run}{selector(name)}", name]


def relocated(options: Mapping[str, Any], summary: Metrics, run: Path) -> dict[str, Any]:
    """Return a run's stored options, with each input under its likeliest name from here."""

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return [found(each) for each in value]
        return whereabouts(value, summary, run)[0] if isinstance(value, str) else value

    moved = {name: found(value) if name in INPUTS else value for name, value in options.items()}
    stages = options.get("stages")
    if isinstance(stages, dict):
        moved["stages"] = {
            title: relocated(stage, summary, run) if isinstance(stage, dict) else stage
            for title, stage in stages.items()
        }
    return moved


def stage_of_chain(name: str, option: str = "model") -> str:
    """Return the stage that a finished chain's folder stands for as this option, or any other name as it is."""
    summary = find_summary(name)
    if summary is None or summary["options"]["command"] != "run":
        return name
    if summary["status"] != "finished":
        raise UserError(f"{name} is a chain that has not finished. Resume it, or name the folder of one of its stages.")
    commands = {str(Path(name, title)): stage["command"] for title, stage in summary["stages"].items()}
    policies = [folder for folder, command in commands.items() if command in (*algorithms.policy_trainers(), "agent")]
    reward_models = [folder for folder, command in commands.items() if command in algorithms.reward_model_trainers()]
    last_policy = policies[-1:]
    fitting = {
        "model": last_policy or reward_models[-1:],
        "reward": reward_models,
        "judge": reward_models + last_policy,
        "reference": last_policy,
    }[option]
    if not fitting:
        raise UserError(f"{name} is a chain in which no stage trains a model for --{option}.")
    if len(fitting) > 1:
        raise UserError(f"{name} is a chain with several models for --{option}. Name one of {', '.join(fitting)}.")
    return fitting[0]
