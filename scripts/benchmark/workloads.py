"""The workloads on which align and its peers are timed. Their sizes are those of their recipes in recipes/bench."""

from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]

TRAINING = ("ppo-short", "ppo-chat", "grpo-chat", "dpo-chat", "sft-chat", "reward-chat")
HYBRID = {"dpo-hybrid": "dpo-chat", "grpo-hybrid": "grpo-chat"}  # those recipes, on a random LFM2-350M
AGENTS = ("ppo-cartpole", "trpo-cartpole", "dqn-cartpole", "sac-pendulum", "td3-pendulum")
PREPARING = {"prepare-16k": 16_000, "prepare-160k": 160_000}  # pairs to read and tokenise for reward-chat
USING = {  # the command, and its prompts, replies or pairs
    "start-up": ("score", 1),
    "sample": ("sample", 32),
    "sample-large": ("sample", 160),
    "score": ("score", 96),
    "score-large": ("score", 480),
    "eval": ("eval", 48),
    "eval-large": ("eval", 240),
}

# One factor at a time, on rows that nothing was tuned to. Most start from SFT on pythia-70m.
_BASE = {"model": "EleutherAI/pythia-70m", "batch_size": 8, "steps": 3}
WIDE: dict[str, tuple[str, dict[str, Any]]] = {
    "pythia-70m": ("sft-chat", _BASE),
    "gpt2": ("sft-chat", _BASE | {"model": "openai-community/gpt2"}),
    "smollm2-360m": ("sft-chat", _BASE | {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "batch_size": 4}),
    "fp32": ("sft-chat", _BASE | {"precision": "fp32"}),
    "lora": ("sft-chat", _BASE | {"lora_rank": 16}),
    "batch-1": ("sft-chat", _BASE | {"batch_size": 1, "steps": 9}),
    "batch-128": ("sft-chat", _BASE | {"batch_size": 128, "steps": 2}),
    "long-prompts": ("sft-chat", _BASE | {"max_length": 1200, "batch_size": 4}),
    "long-replies": (
        "grpo-chat",
        {"batch_size": 2, "group_size": 4, "max_new_tokens": 512, "max_length": 768, "steps": 2},
    ),
}

# The -chat recipes with LoRA on a larger model, under a limit on memory. PPO's reward model is an adapter too.
_LORA = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "lora_rank": 16, "steps": 2}
_FORMS = {"lora": _LORA | {"max_memory": 5.5}, "4bit": _LORA | {"max_memory": 3.5, "load_in_4bit": True}}
LARGE = {
    f"{command}-{form}": (f"{command}-chat", changes)
    for form, changes in _FORMS.items()
    for command in ("sft", "dpo", "grpo", "ppo")
}
SETS = {
    "training": TRAINING,
    "hybrid": (*HYBRID,),
    "agents": AGENTS,
    "preparing": (*PREPARING,),
    "wide": (*WIDE,),
    "using": (*USING,),
    "large": (*LARGE,),
}


def recipe(workload: str) -> dict[str, Any]:
    name, changes = (WIDE | LARGE).get(workload, (HYBRID.get(workload, workload), {}))
    if workload in (*PREPARING, *USING):
        name = "ppo-chat" if workload.startswith("sample") else "reward-chat"
    return yaml.safe_load((ROOT / "recipes" / "bench" / f"{name}.yaml").read_bytes()) | changes


def job(workload: str, work: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The options of align's command, without its output. `work` is the recipe as set_up.py left it in `folder`."""
    rows = {"data": folder / "rows.jsonl"}
    if workload in AGENTS:
        return work | {"eval_every": 10**9, "eval_episodes": 50}
    if workload in PREPARING:
        return {"command": "data", "model": work["model"], "max_length": work["max_length"]} | rows
    if workload not in USING:
        return work | rows
    command = USING[workload][0]
    models = {
        "sample": {"model": work["model"], "max_new_tokens": work.get("max_new_tokens")},
        "score": {"reward": folder / "reward"},
        "eval": {"model": folder / "reward"},
    }
    return {"command": command, "precision": work["precision"]} | rows | models[command]
