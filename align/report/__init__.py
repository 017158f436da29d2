"""The verdict and the page, made from a run folder alone."""

from pathlib import Path

from align.records import Metrics
from align.report.run import Run
from align.report.verdict import verdict
from align.report.writing import is_page, write_page

__all__ = ["Run", "is_page", "review", "verdict", "write_page"]


def review(folder: Path, summary: Metrics) -> list[Metrics]:
    """Refresh a run's page, and return its verdict."""
    run = Run.read(folder, summary)
    write_page([run], folder / "report.html")
    return verdict(run)
