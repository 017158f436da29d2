"""What each command prints when it is done."""

import sys
from typing import Any

from align.files import to_json
from align.options import CheckOptions, DataOptions, EvalOptions, QuickstartOptions
from align.options.shared import Options, Training, Writing
from align.records import Metrics
from align.terminal import say


def show(options: Options, result: Any) -> None:
    if isinstance(options, DataOptions | CheckOptions):
        _print([str(result)])
    elif isinstance(options, EvalOptions):
        _print(_held_out(result))
    elif isinstance(options, Writing) and options.to is None:
        sys.stdout.writelines(map(to_json, result))
    elif isinstance(options, Writing):
        say(f"Wrote {len(result):,} rows to {options.to}")
    elif isinstance(options, QuickstartOptions):
        _print([*_quickstart(result), f"The model is in {options.out / 'ppo' / 'model'}"])
    elif isinstance(options, Training):
        _print([*_held_out(result["eval"]), f"The model is in {options.out / 'model'}"])


def _print(lines: list[str]) -> None:
    say("\n".join(lines), result=True)


def _held_out(results: Metrics) -> list[str]:
    if "return" in results:
        return [f"Mean return over {results['episodes']} episodes: {results['return']:.4g}"]
    if results.get("accuracy") is not None:
        return [
            f"Accuracy on {results['pairs']:,} held-out pairs: {results['accuracy']:.1%} "
            f"(always picking the longer reply: {results['longer_reply_accuracy']:.1%})"
        ]
    if "reward_after" not in results:
        return ["Nothing was held out to evaluate on."]
    error = f" (standard error of the gain: {results['gain_error']:.2g})" if results["gain_error"] is not None else ""
    return [
        f"On {results['replies']:,} replies to held-out prompts:",
        f"  reward    {results['reward_before']:.4g} -> {results['reward_after']:.4g}{error}",
        f"  tokens    {results['length_before']:.1f} -> {results['length_after']:.1f}",
        f"  win rate  {results['win_rate']:.0%}",
        f"  KL        {results['kl']:.2f} nats a reply",
    ]


def _quickstart(summary: Metrics) -> list[str]:
    lines, results = [], summary["eval"]
    for example in summary["examples"]:
        lines += ["", f"{example['prompt']} ..."]
        lines += [f"  {when + ':':8}{' '.join(example[when].split())}" for when in ("before", "after")]
    return [
        *lines,
        "",
        f"Favourable replies to held-out openings, as the classifier judges {results['replies']} of them: "
        f"{results['favourable_before']:.0%} -> {results['favourable_after']:.0%}, at a KL of {results['kl']:.1f} nats",
    ]
