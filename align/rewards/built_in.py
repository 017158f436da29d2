"""Ready-made checks, named as `builtin:NAME`. They are reward functions like any user's."""

import re
from collections.abc import Callable
from decimal import Decimal

from align.rewards.answers import is_right


def final_number(response: str, answer: object) -> float:
    """Return 1 if the reply's final answer equals that of the `answer` column as maths, and otherwise 0."""
    written = f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer)
    return float(is_right(response, written))


def pattern(response: str, pattern: str) -> float:
    """Return 1 if the regular expression is found in the reply, and otherwise 0."""
    if not isinstance(pattern, str):
        raise ValueError(f"--settings read the pattern as the value {pattern}. Put it in round brackets")
    return float(re.search(pattern, response) is not None)


def length(response: str, target_length: float) -> float:
    """Return 0 at that many characters, and 1 less for each such length that the reply is away from it."""
    return -abs(len(response) - target_length) / max(target_length, 1)


ALL: tuple[Callable[..., float], ...] = (final_number, pattern, length)
