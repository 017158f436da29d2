"""A function for each command. Each takes the command's options as keywords, and `recipe`, a YAML file of them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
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
    with _importing():
        return getattr(import_module(f"align.commands.{module}"), name)


@contextmanager
def _importing() -> Iterator[None]:
    """torch and Transformers make a million objects as they load, and no garbage to search them for."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this marks every object as old, which is searched seldom
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()
