"""Write a workload's inputs to a folder, and print the precision that align picks.

This is a process of its own, because a child's peak memory is counted from its parent's.

python set_up.py WORKLOAD DATA STEPS FOLDER PRECISION
"""

import gzip
import json
import re
import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import PREPARING, recipe

from align.hardware import Hardware
from align.options.shared import Engine


def write_reward_model(name: str, folder: Path) -> None:
    """Of the policy's size, with a random head."""
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def write_rows(workload: str, data: Path, steps: int, path: Path) -> None:
    """The first rows that fit the recipe's length whole, so that neither side truncates or drops any."""
    settings = recipe(workload)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    limit = settings["max_length"] - settings.get("max_new_tokens", 0)

    def fits(turns: list[dict[str, str]], **options: bool) -> bool:
        return len(tokenizer.apply_chat_template(turns, return_dict=False, **options)) <= limit

    rows: Iterator[dict[str, Any]]
    if workload in PREPARING:
        rows = cycle(_chat_pairs(data))
    elif workload == "ppo-short":
        rows = ({"prompt": text} for text in _review_openings(data) if len(tokenizer(text).input_ids) <= limit)
    elif workload == "ppo-chat":
        rows = (
            {"prompt": row["prompt"]} for row in _chat_pairs(data) if fits(row["prompt"], add_generation_prompt=True)
        )
    else:
        rows = (row for row in _chat_pairs(data) if all(fits(row["prompt"] + row[s]) for s in ("chosen", "rejected")))
    with path.open("w", encoding="utf-8") as file:
        file.writelines(
            json.dumps(row) + "\n" for row in islice(rows, PREPARING.get(workload, settings["batch_size"] * steps))
        )


def _review_openings(data: Path) -> Iterator[str]:
    """The first three to eight words of film reviews, favourable and unfavourable in turn."""
    sides = [(data / "rt-polarity" / f"rt-polarity.{side}").read_bytes().splitlines() for side in ("pos", "neg")]
    for number, pair in enumerate(zip(*sides, strict=True)):
        yield " ".join(pair[number % 2].decode().split()[: 3 + number % 6])


def _chat_pairs(data: Path) -> Iterator[dict[str, Any]]:
    """HH-RLHF's helpful pairs that differ in the last turn alone, as messages."""
    with gzip.open(data / "hh-rlhf" / "helpful-base-test.jsonl.gz", "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            chosen, rejected = _messages(row["chosen"]), _messages(row["rejected"])
            if chosen[:-1] == rejected[:-1] and chosen[-1]["role"] == rejected[-1]["role"] == "assistant":
                yield {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}


def _messages(transcript: str) -> list[dict[str, str]]:
    parts = re.split(r"\n\n(Human|Assistant): ?", transcript)[1:]
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[who], "content": text} for who, text in zip(parts[::2], parts[1::2], strict=True)]


if __name__ == "__main__":
    workload, data, steps, folder, precision = sys.argv[1:]
    write_rows(workload, Path(data), int(steps), Path(folder, "rows.jsonl"))
    if recipe(workload)["command"] == "ppo":
        write_reward_model(recipe(workload)["model"], Path(folder, "reward"))
    print("bf16" if Hardware.of(Engine.model_validate({"precision": precision})).dtype == torch.bfloat16 else "fp32")
