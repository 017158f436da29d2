"""Peak memory, from start to saved model, where there is no peer to compare with.

python peaks.py 8b|shards FOLDER
"""

import json
import random
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from children import HERE, execute, print_row

LENGTH = 1024  # tokens in a prompt and its reply
NEW_TOKENS = 32  # of those, in PPO
WORDS = ("the", "film", "is", "good", "bad", "a", "story")  # a token each


def run(folder: Path, name: str, options: dict[str, Any], **variables: str) -> dict[str, Any]:
    recipe = folder / f"{name}{variables.get('RANK', '')}.json"
    common = {"out": folder / name, "eval_data": "none", "learning_rate": 1e-5}
    recipe.write_text(json.dumps(options | common, default=str), encoding="utf-8")
    return execute(sys.executable, HERE / "ours.py", "cli", recipe, path=None, **variables)


def write_rows(path: Path, count: int, **tokens: int) -> Path:
    """Write rows of made-up text, with about so many tokens in each column."""
    dice = random.Random(0)
    rows = [{name: " ".join(dice.choices(WORDS, k=size)) for name, size in tokens.items()} for _ in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def four_roles_on_8b(folder: Path, model: Path) -> None:
    """A step of a reward model and then one of PPO against it, in 4 bits. Each fills passes of 1,024 tokens."""
    if not (model / "tokenizer.json").exists():
        execute(sys.executable, HERE / "random_8b.py", model)
    shared = {"model": model, "lora_rank": 16, "load_in_4bit": True, "max_memory": 10, "max_length": LENGTH}
    shared |= {"steps": 1, "batch_size": 1, "micro_tokens": LENGTH}
    pairs = write_rows(folder / "pairs.jsonl", 1, prompt=LENGTH // 2, chosen=LENGTH // 4, rejected=LENGTH // 4)
    prompts = write_rows(folder / "prompts.jsonl", 1, prompt=LENGTH - NEW_TOKENS - 16)
    ppo = {
        "data": prompts,
        "reward": folder / "reward",
        "max_new_tokens": NEW_TOKENS,
        "group_size": 2,
        "minibatches": 1,
    }
    print_row("Step", "Peak, GiB", "Estimate, GiB", "Seconds in all", heading=True)
    for command, options in (("reward", {"data": pairs}), ("ppo", ppo)):
        found = run(folder, command, shared | options | {"command": command})
        print_row(f"`{command}`", f"{found['peak']:.1f}", f"{found['estimate']:.1f}", f"{found['whole']:.0f}")


def two_shards(folder: Path) -> None:
    """SFT of every weight of SmolLM2-360M on one process, and then sharded between two."""
    rows = write_rows(folder / "rows.jsonl", 8, prompt=128, completion=128)
    options = {"command": "sft", "model": "HuggingFaceTB/SmolLM2-360M-Instruct", "data": rows}
    options |= {"steps": 2, "batch_size": 4, "max_length": 512, "micro_tokens": 512}
    alone = run(folder, "alone", options)["peak"]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])

    def peak_of(rank: str) -> float:
        world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        own = {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"}
        return float(run(folder, "sharded", options | {"shard": True}, **world, **own)["peak"])

    with ThreadPoolExecutor(2) as pool:
        peaks = list(pool.map(peak_of, ("0", "1")))
    print_row("One process, GiB", "Each of two, GiB", "Share", heading=True)
    print_row(f"{alone:.2f}", ", ".join(f"{peak:.2f}" for peak in peaks), f"{max(peaks) / alone:.0%}")


def main(workload: str, runs: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if workload == "8b":
            four_roles_on_8b(Path(folder), Path(runs, "random-8b"))
        else:
            two_shards(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
