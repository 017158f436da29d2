"""The model card: what a finished run's `model/` is, how it was made and what it scored."""

import json
from pathlib import Path
from typing import Any

import yaml

from align import algorithms
from align.options.shared import listed
from align.options.stored import product_folder
from align.report.figures import figures
from align.report.run import Run
from align.report.verdict import verdict
from align.stored import manifest
from align.stored.reward_head import HEAD_FILE, HEAD_WEIGHT, TRUNK_PLACE
from align.system.files import replacing
from align.system.terminal import say

KINDS = {
    "sft": "A language model, fine-tuned on demonstrations",
    "agent": "An agent, which `align.agents.load_agent` loads",
}
REWARD_MODEL = "A Bradley-Terry reward model, with one output: the higher, the more preferred"
ON_4BIT_WEIGHTS = """It is a LoRA adapter that was trained on 4-bit weights. Load its base in the same way:
`BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)`.
"""
SHOWN = ("model", "algorithm", "env", "data", "reward", "batch_size", "learning_rate", "beta", "lora_rank", "seed")


def write_card(run: Run) -> None:
    """Write the card, unless the user has written or edited one."""
    card = product_folder(run.folder) / manifest.CARD
    if manifest.is_users(card):
        say(f"{card} is yours, so it is kept. Its figures may be those of earlier weights.")
        return
    options = run.options
    command = options["command"]
    has_own_head = (card.parent / HEAD_FILE).is_file()
    kind = KINDS.get(command, f"A language model, aligned by {command.upper()}")
    if command in algorithms.reward_model_trainers():
        kind = REWARD_MODEL
    lines = ["---", yaml.safe_dump(_metadata(run, has_own_head)).strip(), "---", "", f"{kind}.", ""]
    if has_own_head:
        lines.append(_loading_own_head(card.parent))
    if card.parent.name == "adapter":
        lines.append(ON_4BIT_WEIGHTS)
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


def _loading_own_head(folder: Path) -> str:
    auto_class, path = json.loads((folder / "config.json").read_bytes()).get(TRUNK_PLACE, ("AutoModel", ""))
    inside = f".{path}" if path else ""
    return f"""Transformers has no sequence classifier for this architecture, so the head is in `{HEAD_FILE}`.
It reads the last token. For plain text in place of a conversation, take the ids from `tokenizer(text)`.

```python
from safetensors.torch import load_file
from transformers import {auto_class}, AutoTokenizer

folder = "."  # where these files are
tokenizer = AutoTokenizer.from_pretrained(folder)
trunk = {auto_class}.from_pretrained(folder){inside}
head = load_file(f"{{folder}}/{HEAD_FILE}")["{HEAD_WEIGHT}"]

messages = [{{"role": "user", "content": "Hello"}}, {{"role": "assistant", "content": "Hello!"}}]
ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
score = (head @ trunk(input_ids=ids, use_cache=False).last_hidden_state[0, -1]).item()
```
"""


def _metadata(run: Run, has_own_head: bool) -> dict[str, Any]:
    """The front matter, which the hub reads."""
    command = run.options["command"]
    metadata: dict[str, Any] = {"tags": ["align", command]}
    if command == "agent":
        return metadata
    metadata["library_name"] = "peft" if product_folder(run.folder).name == "adapter" else "transformers"
    if command not in algorithms.reward_model_trainers():
        metadata["pipeline_tag"] = "text-generation"
    elif not has_own_head:  # no stock pipeline would find the head
        metadata["pipeline_tag"] = "text-classification"
    if run.summary["inputs"].get("--model on the hub"):
        metadata["base_model"] = run.options["model"]
    return metadata


def _as_code(value: Any) -> str:
    """Cards get published, so a path is given by its last part alone."""
    if isinstance(value, float):
        return f"`{value:g}`"
    names = [
        Path(name).name if Path(name).is_absolute() or Path(name).exists() else name for name in map(str, listed(value))
    ]
    return ", ".join(f"`{' '.join(name.replace('`', ' ').replace('|', ' ').split())}`" for name in names)
