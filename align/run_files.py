"""Reading what a run wrote. Nothing that it names is loaded."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from align.errors import UserError
from align.records import RUN_FORMAT, Metrics


def read_summary(run: str | os.PathLike[str]) -> Metrics:
    try:
        summary = json.loads(Path(run, "summary.json").read_bytes())
        later = summary["options"]["command"] and summary["format"] > RUN_FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{run} is not a run folder: it has no summary.json that align wrote.") from None
    if later:
        raise UserError(f"{run} was written by a later align. Upgrade to read it.")
    return summary


def read_log(path: Path) -> Iterator[Metrics]:
    """A last line that is still being written, or that a kill cut short, is not read."""
    if path.exists():
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield json.loads(line)
                except ValueError:
                    if line.endswith(b"\n"):
                        raise UserError(f"{path}, line {number}: it is not valid JSON.") from None
