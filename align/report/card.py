"""The model card: what a finished run's `model/` is, how it was made and what it scored."""

from pathlib import Path
from typing import Any

import yaml

from align.options.shared import listed
from align.report.figures import figures
from align.report.run import Run
from align.report.verdict import verdict
from align.stored import manifest
from align.system.files import replacing
from align.system.terminal import say

KINDS = {
    "sft": "A language model, fine-tuned on demonstrations",
    "reward": "A Bradley-Terry reward model, with one output: the higher, the more preferred",
    "agent": "An agent, which `align.agents.load_agent` loads",
}
SHOWN = ("model", "algorithm", "env", "data", "reward", "batch_size", "learning_rate", "beta", "lora_rank", "seed")


def write_card(run: Run) -> None:
    """Write the card, unless the user has written or edited one."""
    card = run.folder / "model" / manifest.CARD
    if manifest.is_users(card):
        say(f"{card} is yours, so it is kept. Its figures may be those of earlier weights.")
        return
    options, command = run.options, run.options["command"]
    front: dict[str, Any] = {"tags": ["align", command]}
    if command != "agent":
        front |= {"library_name": "transformers"}
        front |= {"pipeline_tag": "text-classification" if command == "reward" else "text-generation"}
        front |= {"base_model": options["model"]} if run.summary["inputs"].get("--model on the hub") else {}
    kind = KINDS.get(command, f"A language model, aligned by {command.upper()}")
    lines = ["---", yaml.safe_dump(front).strip(), "---", "", f"{kind}.", ""]
    lines += [f"align {run.summary['versions']['align-rlhf']} trained it for {run.summary['steps']:,} steps."]
    lines += [f"These are the weights of step {run.summary['best_step']:,}.", "", "| Option | Value |", "| --- | --- |"]
    lines += [f"| {name} | {_as_code(options[name])} |" for name in SHOWN if options.get(name) is not None]
    if found := figures(run.results):
        lines += ["", "| Held out | Value | Note |", "| --- | --- | --- |"]
        lines += [f"| {_as_code(name)} | {value} | {note} |" for name, value, note in found]
    lines += ["", *(finding["text"] for finding in verdict(run)), ""]
    if command != "agent":
        lines += ["It has had no test for safety. The terms of its starting model and of its data apply to it.", ""]
    with replacing(card) as draft:
        draft.write_text("\n".join(lines), encoding="utf-8", errors="replace")
    manifest.add_to_manifest(card)


def _as_code(value: Any) -> str:
    """Cards get published, so a path is given by its last part alone."""
    if isinstance(value, float):
        return f"`{value:g}`"
    names = [
        Path(name).name if Path(name).is_absolute() or Path(name).exists() else name for name in map(str, listed(value))
    ]
    return ", ".join(f"`{' '.join(name.replace('`', ' ').replace('|', ' ').split())}`" for name in names)
