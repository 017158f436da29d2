"""A function for each command. Each takes the command's options as keywords, and `recipe`, a YAML file of them."""

import gc
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

# By command, its module here and its function. A module loads only when its command runs, since most need torch.
FUNCTIONS = {
    "quickstart": ("chains", "quickstart"),
    "run": ("chains", "run_recipe"),
    "data": ("inspection", "inspect_data"),
    "sft": ("training", "train_sft"),
    "reward": ("training", "train_reward"),
    "dpo": ("training", "train_dpo"),
    "ppo": ("training", "train_ppo"),
    "grpo": ("training", "train_grpo"),
    "rloo": ("training", "train_rloo"),
    "chat": ("chatting", "chat"),
    "pairs": ("rows", "make_pairs"),
    "score": ("rows", "score"),
    "sample": ("rows", "sample"),
    "agent": ("training", "train_agent"),
    "eval": ("evaluating", "evaluate"),
    "report": ("reporting", "make_report"),
    "check": ("checking", "check"),
}


def function(command: str) -> Callable[..., Any]:
    module, name = FUNCTIONS[command]
    path = f"align.commands.{module}"
    return getattr(import_module(path) if path in sys.modules else _first_import(path), name)


def _first_import(path: str) -> ModuleType:
    """torch and Transformers make 600,000 objects as they load, and little garbage to search them for."""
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
