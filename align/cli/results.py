"""What each command prints when it is done."""

import sys
from pathlib import Path
from typing import Any

from align.options import ChatOptions, EvalOptions, PairsOptions, ReportOptions, SampleOptions, ScoreOptions
from align.options.shared import CheckpointOptions, Options
from align.records import Metrics
from align.system import processes
from align.system.files import to_json
from align.system.terminal import say

SHOWN = 200  # characters of an example


def show(options: Options | None, result: Any) -> None:
    """A recipe of stages has no `options`."""
    if isinstance(options, PairsOptions | SampleOptions | ScoreOptions):
        if options.to is not None:
            say(f"Wrote {len(result):,} rows to {options.to}")
        elif processes.is_main():
            sys.stdout.writelines(map(to_json, result))
    elif options is None or isinstance(options, CheckpointOptions):
        if "status" in result:  # a dry run has printed all that it has to say
            say("\n".join(_run(result, getattr(options, "out", None))), result=True)
    elif isinstance(options, EvalOptions):
        say("\n".join(_figures(result)), result=True)
    elif not isinstance(options, ChatOptions):
        say(f"Wrote {result}" if isinstance(options, ReportOptions) else str(result), result=True)


def _figures(results: Metrics) -> list[str]:
    from align.report.figures import figures

    lines = [
        f"  {name:19} {value.replace('→', '->'):20}{note.replace('±', '+-')}" for name, value, note in figures(results)
    ]
    return lines or ["No held-out data had anything to judge."]


def _run(summary: Metrics, out: Path | None) -> list[str]:
    lines, out = [], out or Path(summary["options"]["out"])
    for example in summary.get("examples", ()):
        lines += ["", f"{' '.join(example['prompt'].split()):.{SHOWN}} ..."]
        lines += [f"  {when + ':':8}{' '.join(example[when].split()):.{SHOWN}}" for when in ("before", "after")]
    if "verdict" not in summary:  # no stage trains
        return [*(_figures(summary["eval"]) if summary["eval"] else ()), f"The results are in {out}"]
    return [
        *lines,
        "",
        *_figures(summary["eval"]),
        "",
        *(finding["text"] for finding in summary["verdict"]),
        f"The model, from step {summary['best_step']:,} of {summary['steps']:,}: {summary.get('model', out / 'model')}",
        f"The report: {out / 'report.html'}",
    ]
