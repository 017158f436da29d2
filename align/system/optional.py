"""Importing bitsandbytes, which is an extra, and peft, which imports it wherever it is installed."""

import importlib
import importlib.util
import logging
import sys
from typing import Any

from align.errors import UserError

NAME = "bitsandbytes"


def require_bitsandbytes() -> None:
    if importlib.util.find_spec(NAME) is None:
        raise UserError(f'4-bit weights need {NAME}. Install it with: pip install "align-rlhf[4bit]"')


def bitsandbytes() -> Any:
    """Import it without the package `kernels`, with which it would fetch compiled code from the hub and run it."""
    if NAME not in sys.modules:
        require_bitsandbytes()
        logging.getLogger(f"{NAME}.backends.cpu.ops").setLevel(logging.ERROR)  # it warns that it did not
        modules: dict[str, Any] = sys.modules
        kernels = modules.get("kernels")
        modules["kernels"] = None
        try:
            importlib.import_module(NAME)
        finally:
            del modules["kernels"]
            if kernels is not None:
                modules["kernels"] = kernels
    return sys.modules[NAME]


def peft() -> Any:
    if importlib.util.find_spec(NAME) is not None:
        bitsandbytes()
    return importlib.import_module("peft")
