"""A function for each command. Each takes the command's options as keywords, and `recipe`, a YAML file of them."""

import gc
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from align import algorithms


class Location(NamedTuple):
    module: str  # in this package
    function: str


# A module loads only when its command runs, since most need torch. The trainers are in `algorithms.TABLE`.
LOCATIONS = {
    "quickstart": Location("chains", "quickstart"),
    "run": Location("chains", "run_recipe"),
    "data": Location("inspection", "inspect_data"),
    "chat": Location("chat", "chat"),
    "pairs": Location("rows", "make_pairs"),
    "score": Location("rows", "score"),
    "sample": Location("rows", "sample"),
    "agent": Location("training", "train_agent"),
    "eval": Location("evaluation", "evaluate"),
    "report": Location("report", "make_report"),
    "check": Location("check", "check"),
}


def function_names() -> dict[str, str]:
    """Return the name of each command's function in `align`."""
    trainers = {name: f"train_{name}" for name in algorithms.names()}
    return trainers | {command: location.function for command, location in LOCATIONS.items()}


def function(command: str) -> Callable[..., Any]:
    """Return the command's function. Each call of it executes a user's file once, for all that the file supplies."""
    from align.system.functions import executing_files_once

    return executing_files_once()(_find(command))


def _find(command: str) -> Callable[..., Any]:
    if command not in LOCATIONS:
        return _module("training").training_function(command)
    location = LOCATIONS[command]
    return getattr(_module(location.module), location.function)


def _module(name: str) -> ModuleType:
    path = f"align.commands.{name}"
    return import_module(path) if path in sys.modules else _import_without_gc(path)


def _import_without_gc(path: str) -> ModuleType:
    """Import with the collector off: torch and Transformers make 600,000 objects as they load, and little garbage."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(path)
    finally:
        if not gc.get_freeze_count():  # this marks every object as old, which is searched seldom
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()
