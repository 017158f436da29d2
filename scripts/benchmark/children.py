"""Running one side of a comparison in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from workloads import ROOT

PEERS = ("trl==1.21.0", "peft", "bitsandbytes", "stable-baselines3==2.9.2", "sb3-contrib")
TRL_WITH_PPO = "trl==1.12.0"
HERE = Path(__file__).parent


def execute(*command: object, path: Path | None = None, **variables: str) -> dict[str, Any]:
    """The `whole` time and `peak` GiB of a command, and the JSON on its last line, if there is any."""
    environment = os.environ | variables | ({"PYTHONPATH": str(path)} if path else {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        whole, peak = time.perf_counter() - began, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
        output.seek(0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{errors.read()[-4000:]}\nThe command above failed.")
        last = ["", *output.read().splitlines()][-1]
    return {"whole": whole, "peak": peak} | (json.loads(last) if last.startswith("{") else {})


def peer(folder: Path, script: str, *arguments: object, with_ppo: bool = False) -> dict[str, Any]:
    """In the peers' own environment, which is made if needed."""
    python, older = folder / "bin" / "python", folder / "trl112"
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != str(PEERS):
        execute(sys.executable, "-m", "venv", folder)
        execute(python, "-m", "pip", "install", "--constraint", ROOT / "scripts" / "constraints.txt", "torch", *PEERS)
        execute(python, "-m", "pip", "install", "--no-deps", "--target", older, TRL_WITH_PPO)
        stamp.write_text(str(PEERS), encoding="utf-8")
    return execute(python, HERE / script, *arguments, path=older if with_ppo else None)


def print_row(*cells: object, heading: bool = False) -> None:
    print(
        "\n" * heading + "| " + " | ".join(map(str, cells)) + " |" + ("\n" + "| --- " * len(cells) + "|") * heading,
        flush=True,
    )
