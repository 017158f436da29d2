"""Write a workload's recipe and inputs to a folder, and print the machine's matrix-multiply rate.

This is a process of its own, because a child's peak memory is counted from its parent's.

python set_up.py WORKLOAD DATA|0.5B|1.5B FOLDER [OPTION=VALUE...]
"""

import gzip
import json
import random
import re
import sys
import time
from collections.abc import Iterator
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from workloads import HYBRID, LARGE, PREPARING, ROOT, USING, WIDE, recipe

import align
from align.options.shared import DeviceOptions
from align.system.hardware import Hardware
from align.system.products import product

sys.path.append(str(ROOT))

from tests import tiny

Row = dict[str, Any]


def write_reward_model(name: str, folder: Path) -> None:
    """Of the policy's size, with a random head."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = "<empty_output>" if "<empty_output>" in tokenizer.get_vocab() else tokenizer.eos_token
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(name, num_labels=1, pad_token_id=tokenizer.pad_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_reward_adapter(work: Row, folder: Path) -> None:
    """Train one for a step, on a pair of a few tokens. As an adapter, it shares the policy's weights."""
    given = {name: work[name] for name in ("model", "lora_rank", "load_in_4bit") if name in work}
    pair = {"prompt": "Hello", "chosen": "Hello!", "rejected": "No."}
    align.train_reward(**given, data=[pair], eval_data="none", steps=1, batch_size=1, out=folder)


def write_hybrid(name: str, folder: Path) -> Path:
    """Write a random model of LFM2-350M's shape. It gets this model's tokenizer, and so the same tokens to read."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    config = transformers.Lfm2Config(**tiny.LFM2_350M, **ids)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def rows_for(workload: str, work: Row, data: str) -> Iterator[Row]:
    """Those that fit the recipe's length whole, so that neither side truncates or drops any."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"])
    limit, file = (
        work["max_length"] - work.get("max_new_tokens", 0),
        "harmless" if workload in (*WIDE, *USING) else "helpful",
    )
    pairs = (
        _made_up_pairs()
        if data in tiny.REAL_SHAPES
        else _chat_pairs(Path(data, "hh-rlhf", f"{file}-base-test.jsonl.gz"))
    )
    if workload in PREPARING:
        yield from cycle(pairs)
    elif workload == "ppo-short" and data not in tiny.REAL_SHAPES:
        yield from ({"prompt": t} for t in _review_openings(Path(data)) if len(tokenizer(t).input_ids) <= limit)
    elif not tokenizer.chat_template:
        for pair in pairs:
            prompt = "\n".join(turn["content"] for turn in pair["prompt"])
            while workload == "long-prompts" and len(tokenizer(prompt).input_ids) < 1000:
                prompt = f"{next(pairs)['chosen'][0]['content']}\n{prompt}"
            row = {"prompt": prompt.strip(), "completion": " " + pair["chosen"][0]["content"].strip()}
            if len(tokenizer("".join(row.values())).input_ids) < limit:
                yield row
    else:
        for pair in pairs:
            if "max_new_tokens" in work:
                row = {"prompt": pair["prompt"][-1:] if workload == "ppo-short" else pair["prompt"]}
                talks = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)]
            else:
                one = work["command"] == "sft" or (workload in USING and USING[workload][0] == "score")
                row = {"prompt": pair["prompt"], "completion": pair["chosen"]} if one else pair
                sides = [pair["prompt"] + pair[side] for side in ("chosen", "rejected")]
                talks = tokenizer.apply_chat_template(sides, return_dict=False)
            if max(map(len, talks)) <= limit:
                yield row


def _made_up_pairs() -> Iterator[Row]:
    dice, words = random.Random(0), " ".join(tiny.CORPUS).split()

    def turn(role: str, most: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(dice.choices(words, k=dice.randint(3, most)))}]

    return (
        {"prompt": turn("user", 250), "chosen": turn("assistant", 150), "rejected": turn("assistant", 150)}
        for _ in count()
    )


def matrix_rate(hardware: Hardware) -> float:
    """Operations a second, on the best of several large products."""
    size = 1536 if hardware.device.type == "cpu" else 8192
    x, times = torch.randn(size, size, dtype=hardware.dtype, device=hardware.device), []
    for _ in range(10):
        began = time.perf_counter()
        float(product(x, x.T)[0, 0])
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def _review_openings(data: Path) -> Iterator[str]:
    """The first three to eight words of film reviews, favourable and unfavourable in turn."""
    sides = [(data / "rt-polarity" / f"rt-polarity.{side}").read_bytes().splitlines() for side in ("pos", "neg")]
    for number, pair in enumerate(zip(*sides, strict=True)):
        yield " ".join(pair[number % 2].decode().split()[: 3 + number % 6])


def _chat_pairs(path: Path) -> Iterator[Row]:
    """HH-RLHF's pairs that differ in the last turn alone, as messages."""
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            chosen, rejected = _messages(row["chosen"]), _messages(row["rejected"])
            if chosen[:-1] == rejected[:-1] and chosen[-1]["role"] == rejected[-1]["role"] == "assistant":
                yield {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}


def _messages(transcript: str) -> list[dict[str, str]]:
    parts = re.split(r"\n\n(Human|Assistant): ?", transcript)[1:]
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[who], "content": text} for who, text in zip(parts[::2], parts[1::2], strict=True)]


def main(workload: str, data: str, name: str, *changes: str) -> None:
    folder, work = (
        Path(name),
        recipe(workload) | {k: yaml.safe_load(v) for k, v in (each.split("=") for each in changes)},
    )
    hardware = Hardware.of(DeviceOptions(precision=work.get("precision", "auto")))
    peers = {"precision": hardware.precision}
    if data in tiny.REAL_SHAPES:
        work["model"] = str(tiny.write_real_shape(folder / "model", data))
    if workload in HYBRID:
        work["model"] = str(write_hybrid(work["model"], folder / "hybrid"))
    if work["command"] == "ppo" or workload in USING:
        if workload in LARGE:
            write_reward_adapter(work, folder / "reward")
        else:
            write_reward_model(work["model"], folder / "reward")
        work |= {"reward": str(folder / "reward")} if work["command"] == "ppo" else {}
    wanted = (PREPARING | {name: rows for name, (_, rows) in USING.items()}).get(
        workload, work["batch_size"] * work["steps"]
    )
    with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in islice(rows_for(workload, work, data), wanted))
    (folder / "work.json").write_text(json.dumps(work | peers), encoding="utf-8")
    print(json.dumps({"rate": matrix_rate(hardware), "precision": work.get("precision", "auto")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
