"""Reading what a run wrote. Nothing that it names is loaded."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from align.errors import UserError, refuse_newer_format
from align.options.migration import RUN_FORMAT
from align.options.stored import find_summary
from align.records import Metrics


def read_summary(run: str | os.PathLike[str]) -> Metrics:
    if (summary := find_summary(run)) is None:
        raise UserError(f"{run} is not a run folder: it has no summary.json that align wrote.")
    refuse_newer_format(run, summary["format"], RUN_FORMAT)
    return summary


def is_agent(run: str) -> bool:
    return any(Path(run, inside, "agent.json").is_file() for inside in (".", "model"))


def read_log(path: Path) -> Iterator[Metrics]:
    """Yield a log's lines, but for a last one that is still being written or that a kill cut short."""
    if path.exists():
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield json.loads(line)
                except ValueError:
                    if line.endswith(b"\n"):
                        raise UserError(f"{path}, line {number}: it is not valid JSON.") from None
