"""`align data`: what was read, what was left out and why."""

from typing import Any

from align.commands.output import check_output, write_rows
from align.data.export import standard_rows
from align.data.survey import DataReport, survey
from align.options import DataOptions, resolve
from align.system.terminal import say


def inspect_data(data: Any = None, **given: Any) -> DataReport:
    """Return a report on the data, which is meant to be printed. See `align.options.DataOptions`."""
    if data is not None:
        given["data"] = data
    options = resolve(DataOptions, given)
    check_output(options)
    report, examples = survey(options)
    if options.to is not None:
        rows = list(standard_rows(examples))
        write_rows(options, rows)
        say(f"Wrote {len(rows):,} rows to {options.to}" + (". Ties are not among them." if report.ties else ""))
    return report
