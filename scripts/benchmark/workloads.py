"""The workloads on which align and its peer are timed. Their sizes are those of their recipes in recipes/bench."""

from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
TRAINING = ("ppo-short", "ppo-chat", "reward-chat")
PREPARING = {"prepare-16k": 16_000, "prepare-160k": 160_000}  # pairs to read and tokenise for reward-chat


def recipe_file(workload: str) -> Path:
    return ROOT / "recipes" / "bench" / f"{'reward-chat' if workload in PREPARING else workload}.yaml"


def recipe(workload: str) -> dict[str, Any]:
    return yaml.safe_load(recipe_file(workload).read_bytes())
