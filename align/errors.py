"""The errors that align raises on purpose."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can put right. The command line prints it and exits with status 2."""


class RewardFailed(UserError):
    """A user's reward function raised, or gave no number. Nothing has changed yet, so the run can be saved."""


class RewardInterrupted(RewardFailed):
    """A user's reward function was broken off, because the run was asked to stop while it was waiting for it."""


class OverBudget(UserError):
    """A sharded run is out of memory, and should resume with this many tokens a pass."""

    def __init__(self, tokens: int) -> None:
        super().__init__(f"Out of memory. The same command resumes the run with --micro-tokens {tokens}.")
        self.tokens = tokens


def refuse_newer_format(name: object, found: int, known: int) -> None:
    """Raise an error if a stored thing's format number is above the one that this version knows."""
    if found > known:
        raise UserError(f"{name} was written by a later align. Upgrade to read it.")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search(r"out of memory|can't allocate memory", str(error)))


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known word, or an empty string when none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type's name if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
