"""What each command prints when it is done."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from align.options import ChatOptions, EvalOptions, PairsOptions, ReportOptions, SampleOptions, ScoreOptions
from align.options.shared import CheckpointOptions, Options
from align.options.stored import product_folder
from align.records import Metrics
from align.system import processes
from align.system.files import to_json
from align.system.terminal import say


def show(options: Options | None, result: Any) -> None:
    """Print a command's result. `options` is None for a recipe of stages."""
    if isinstance(options, PairsOptions | SampleOptions | ScoreOptions):
        if options.to is not None:
            say(f"Wrote {len(result):,} rows to {options.to}")
        elif processes.is_main():
            sys.stdout.writelines(map(to_json, result))
    elif options is None or isinstance(options, CheckpointOptions):
        if "status" in result:  # a dry run has printed all that it has to say
            say("\n".join(_run_summary(result, getattr(options, "out", None))), result=True)
    elif isinstance(options, EvalOptions):
        say("\n".join([*_examples(result.get("before_and_after", ())), *_figures(result)]), result=True)
    elif isinstance(options, ReportOptions):
        say(f"Wrote {result}", result=True)
    elif not isinstance(options, ChatOptions):
        say(str(result), result=True)


def _figures(results: Metrics) -> list[str]:
    from align.report.figures import figures

    lines = [f"  {name:19} {_in_ascii(value):19} {_in_ascii(note)}" for name, value, note in figures(results)]
    return lines or ["No held-out data had anything to judge."]


def _in_ascii(text: str) -> str:
    return text.replace("→", "->").replace("±", "+-")


def _examples(examples: Sequence[Metrics]) -> list[str]:
    """Return the held-out replies before and after, and those to the one general prompt that has moved most."""
    from align.runs.examples import excerpt

    held_out = [example for example in examples if "drift" not in example]
    drifted = [example for example in examples if "drift" in example]
    lines = []
    for example in [*held_out, *drifted[:1]]:
        lead = "The general question that moved most: " if "drift" in example else "> "
        lines += [
            lead + excerpt(example["prompt"]),
            f"  before: {excerpt(example['before'])}",
            f"  after:  {excerpt(example['after'])}",
            "",
        ]
    return lines


def _run_summary(summary: Metrics, out: Path | None) -> list[str]:
    out = out or Path(summary["options"]["out"])
    if "verdict" not in summary:  # no stage trains
        figures = _figures(summary["eval"]) if summary["eval"] else []
        return [*figures, f"The results are in {out}"]
    model = summary.get("model", product_folder(out))
    return [
        "",
        *_examples(summary.get("examples", ())),
        *_figures(summary["eval"]),
        "",
        *(finding["text"] for finding in summary["verdict"]),
        f"The model, from step {summary['best_step']:,} of {summary['steps']:,}: {model}",
        f"The report: {out / 'report.html'}",
    ]
