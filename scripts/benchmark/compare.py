"""Time align beside TRL, one process at a time, and print a table. Run it on an otherwise idle Linux or macOS machine.

A training figure is the mean of the steps after the first. align runs from the command line, on its recipe.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from workloads import PREPARING, ROOT, TRAINING, recipe, recipe_file

TRL, TRL_WITH_PPO = "trl==1.21.0", "trl==1.12.0"
TRL_MICRO_BATCH = {"ppo-short": 16, "ppo-chat": 4}  # its fastest on two cores; elsewhere that is 1

# The prototype fixes bf16 in a default argument.
SKETCH = (
    "import runpy, sys, torch; sys.path.insert(0, sys.argv.pop(1)); import packed; "
    "packed.load.__defaults__ = (getattr(torch, sys.argv.pop(1)),); runpy.run_module('steps', run_name='__main__')"
)


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_gib: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gib:.1f} GiB"


def execute(*command: object, path: Path | None = None) -> tuple[str, Timing]:
    """The last line that a command prints, with its time and peak memory."""
    environment = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        timing = Timing(time.perf_counter() - began, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20))
        output.seek(0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{errors.read()[-4000:]}\nThe command above failed.")
        return ["", *output.read().splitlines()][-1], timing


def time_align(workload: str, folder: Path, precision: str, steps: int) -> Timing:
    work, align = recipe(workload), (sys.executable, "-m", "align")
    if workload in PREPARING:  # start-up, reading and the survey included
        return execute(
            *align, "data", folder / "rows.jsonl", "--model", work["model"], "--max-length", work["max_length"]
        )[1]
    options = {"recipe": recipe_file(workload), "data": folder / "rows.jsonl", "out": folder / "run", "steps": steps}
    options |= {"precision": precision} | ({"reward": folder / "reward"} if work["command"] == "ppo" else {})
    _, whole = execute(*align, work["command"], *(f"--{name}={value}" for name, value in options.items()))
    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_bytes().splitlines()]
    if any(line.get("updates") != work.get("epochs") or line["rejected"] for line in lines):
        raise SystemExit(f"{workload}: align skipped updates, so its time cannot be compared.")
    return Timing(statistics.mean(line["seconds"] for line in lines[1:]), whole.peak_gib)


def time_trl(workload: str, folder: Path, precision: str, arguments: argparse.Namespace) -> Timing:
    peers, micro = arguments.peers, arguments.trl_micro_batch or TRL_MICRO_BATCH.get(workload, 1)
    python, with_ppo = peers / "bin" / "python", peers / "trl112"
    if not with_ppo.exists():  # kept out of align's own environment
        execute(sys.executable, "-m", "venv", peers)
        execute(
            python, "-m", "pip", "install", "--constraint", ROOT / "scripts" / "constraints.txt", "torch", TRL, "peft"
        )
        execute(python, "-m", "pip", "install", "--no-deps", "--target", with_ppo, TRL_WITH_PPO)
    script = Path(__file__).with_name("trl_peer.py")
    path = with_ppo if workload.startswith("ppo") else None
    seconds, whole = execute(
        python, script, workload, folder / "rows.jsonl", precision, arguments.steps, micro, path=path
    )
    return Timing(float(seconds), whole.peak_gib)


def time_sketch(workload: str, precision: str, sketch: Path) -> Timing:
    line, whole = execute(
        sys.executable, "-B", "-c", SKETCH, sketch, {"bf16": "bfloat16", "fp32": "float32"}[precision], workload
    )
    return Timing(json.loads(line)["seconds_per_step"], whole.peak_gib)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    known = [*TRAINING, *PREPARING]
    parser.add_argument(
        "workloads", nargs="*", default=known, metavar="WORKLOAD", help=f"of {', '.join(known)}; default: all"
    )
    parser.add_argument(
        "--data", type=Path, default=ROOT.parent / "shared" / "data", help="holds hh-rlhf/ and rt-polarity/"
    )
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto", help="for every side")
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up")
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers", help="TRL's environment, made if needed")
    parser.add_argument("--trl-micro-batch", type=int, help="try others on your hardware, and quote TRL's fastest")
    parser.add_argument("--no-trl", action="store_true", help="leave TRL out")
    parser.add_argument("--sketch", type=Path, help="also time the engine's prototype, from this folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"there is no workload {unknown.pop()}")
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    if not (arguments.data / "hh-rlhf").is_dir():
        parser.error(f"{arguments.data} has no hh-rlhf folder: see docs/performance.md")
    return arguments


def main() -> None:
    arguments = parse()
    print(
        "| Workload | Precision | align | Beside | Its figures | align is faster by |\n" + "| --- " * 6 + "|",
        flush=True,
    )
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as name:
            folder, given = Path(name), (workload, arguments.data, arguments.steps, name, arguments.precision)
            precision, _ = execute(sys.executable, Path(__file__).with_name("set_up.py"), *given)
            ours, others = time_align(workload, folder, precision, arguments.steps), {}
            if arguments.sketch and workload in TRAINING:
                others["prototype"] = time_sketch(workload, precision, arguments.sketch)
            if not arguments.no_trl:
                others["TRL"] = time_trl(workload, folder, precision, arguments)
        columns = [f"{name} | {theirs} | {theirs.seconds / ours.seconds:.2f}" for name, theirs in others.items()]
        print("\n".join(f"| {workload} | {precision} | {ours} | {rest} |" for rest in columns or ["| |"]), flush=True)


if __name__ == "__main__":
    main()
