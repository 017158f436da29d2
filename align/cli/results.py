"""What each command prints when it is done."""

import sys
from typing import Any

from align.files import to_json
from align.options import EvalOptions, PairsOptions, QuickstartOptions, ReportOptions, SampleOptions, ScoreOptions
from align.options.shared import Options, Training
from align.records import Metrics
from align.terminal import say


def show(options: Options, result: Any) -> None:
    if isinstance(options, PairsOptions | SampleOptions | ScoreOptions):
        if options.to is None:
            sys.stdout.writelines(map(to_json, result))
        else:
            say(f"Wrote {len(result):,} rows to {options.to}")
        return
    if isinstance(options, Training):
        lines = _run(options, result)
    elif isinstance(options, EvalOptions):
        lines = _figures(result)
    else:
        lines = [f"Wrote {result}" if isinstance(options, ReportOptions) else str(result)]
    say("\n".join(lines), result=True)


def _figures(results: Metrics) -> list[str]:
    from align.report.figures import figures

    lines = [
        f"  {name:16} {value.replace('→', '->'):20}{note.replace('±', '+-')}" for name, value, note in figures(results)
    ]
    return lines or ["No held-out data had anything to judge."]


def _run(options: Training, summary: Metrics) -> list[str]:
    lines = []
    for example in summary.get("examples", ()):
        lines += ["", f"{example['prompt']} ..."]
        lines += [f"  {when + ':':8}{' '.join(example[when].split())}" for when in ("before", "after")]
    model = options.out / "ppo" / "model" if isinstance(options, QuickstartOptions) else options.out / "model"
    return [
        *lines,
        "",
        *_figures(summary["eval"]),
        "",
        *(finding["text"] for finding in summary["verdict"]),
        f"The model, from step {summary['best_step']:,} of {summary['steps']:,}: {model}",
        f"The report: {options.out / 'report.html'}",
    ]
