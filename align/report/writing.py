"""report.html: one file, which needs no network and may not use one."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2

from align.errors import UserError
from align.records import Metrics
from align.report.charts import charts
from align.report.figures import figures
from align.report.replies import replies
from align.report.run import Run
from align.report.verdict import verdict
from align.system.files import replacing

MARK = b'<meta name="generator" content="align">'


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("align.report", "page")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html")


def write_page(runs: Sequence[Run], path: Path) -> None:
    names = [run.folder.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [run.folder.as_posix() for run in runs]
    try:
        page = _template().render(
            runs=[_described(run, name) for run, name in zip(runs, names, strict=True)],
            charts=charts(runs, names),
            figures=_side_by_side([{name: value for name, value, _ in figures(run.results)} for run in runs]),
            options=_options(runs),
            plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{', '.join(names)}: its files are not as align wrote them ({error!r}).") from error
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK in file.read(500)


def _described(run: Run, name: str) -> Metrics:
    options = run.options
    subject = (
        f"{options['algorithm']} on {options['env']}"
        if "env" in options
        else f"{options['command']} on {options['model']}"
    )
    facts = {"name": name, "subject": subject, "summary": run.summary, "done": int(max(run.values("step"), default=0))}
    return facts | {"verdict": verdict(run), "figures": figures(run.results)} | replies(run)


def _side_by_side(columns: Sequence[Metrics]) -> dict[str, list[object]]:
    return {name: [column.get(name, "") for column in columns] for each in columns for name in each}


def _options(runs: Sequence[Run]) -> dict[str, list[object]]:
    """Return all of one run's options, or those in which several differ."""
    table = _side_by_side([run.options for run in runs]).items()
    return {name: row for name, row in table if name != "out" and (len(runs) == 1 or row.count(row[0]) < len(row))}
