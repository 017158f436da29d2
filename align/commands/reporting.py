"""`align report`."""

import os
from pathlib import Path
from typing import Any

from align import report
from align.commands.output import check_file
from align.options import ReportOptions, resolve


def make_report(*runs: str | os.PathLike[str], **given: Any) -> Path:
    """Returns where the page is. See `align.options.ReportOptions`."""
    options = resolve(ReportOptions, given | ({"runs": list(runs)} if runs else {}))
    found = [report.Run.read(folder) for folder in options.runs]
    path = options.to or (options.runs[0] if len(found) == 1 else Path()) / "report.html"
    check_file("--to", path, options.overwrite or report.is_page(path))
    report.write_page(found, path)
    return path
