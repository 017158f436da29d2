"""Time align beside its peers, one process at a time, and print tables. Use an otherwise idle Linux or macOS machine.

A training figure is the mean of the steps after the first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import versions
from children import HERE, execute, peer, print_row
from workloads import AGENTS, HYBRID, LARGE, PREPARING, ROOT, SETS, TRAINING, USING, WIDE, job, recipe

# The peers' fastest on two cores. Elsewhere that is a batch of 1, which has no padding, and one thread.
PEER_BATCH = {
    "ppo-short": 16,
    "ppo-chat": 4,
    "grpo-chat": 2,
    "grpo-hybrid": 2,
    "long-replies": 2,
    "sample": 32,
    "score": 8,
    "eval": 8,
}
PEER_BATCH |= {name: PEER_BATCH.get(chat, 1) for name, (chat, _) in LARGE.items()}
PEER_BATCH |= dict.fromkeys(("pythia-70m", "gpt2", "fp32", "lora", "batch-128"), 2)
SB3_THREADS = {"dqn-cartpole": 2, "sac-pendulum": 2, "td3-pendulum": 2}
PEAKS = ("8b", "shards")
OTHERS = ("agreement", "methods", "race", *PEAKS)

# The prototype fixes bf16 in a default argument.
SKETCH = (
    "import runpy, sys, torch; sys.path.insert(0, sys.argv.pop(1)); import packed; "
    "packed.load.__defaults__ = (getattr(torch, sys.argv.pop(1)),); runpy.run_module('steps', run_name='__main__')"
)

Figures = dict[str, Any]


def ours(options: Figures, folder: Path, route: str = "cli") -> Figures:
    (folder / "ours.json").write_text(json.dumps(options, default=str))
    return execute(sys.executable, HERE / "ours.py", route, folder / "ours.json")


def train(work: Figures, folder: Path, route: str = "cli") -> Figures:
    found = ours(work | {"data": folder / "rows.jsonl", "out": folder / route}, folder, route)
    lines = [json.loads(line) for line in (folder / route / "metrics.jsonl").read_bytes().splitlines()]
    if any(line.get("updates", 1) != work.get("epochs", 1) or line["rejected"] for line in lines):
        raise SystemExit("align skipped updates, so its time cannot be compared.")
    seconds = statistics.mean(line["seconds"] for line in lines[1:] or lines)
    return found | {"seconds": seconds, "rate": statistics.mean(found["operations"][-len(lines[1:]) :]) / seconds}


def trl(name: str, folder: Path, arguments: argparse.Namespace, *mode: str) -> Figures | None:
    batch, ppo = arguments.peer_batch or PEER_BATCH.get(name, 1), recipe(name)["command"] == "ppo"
    return None if arguments.alone else peer(arguments.peers, "trl_peer.py", folder, batch, *mode, with_ppo=ppo)


def beside(mine: Figures, theirs: Figures | None, clock: str = "seconds") -> list[str]:
    """Both times, their ratio, and both peaks."""
    if theirs is None:
        return [f"{mine[clock]:.2f}", "", "", f"{mine['peak']:.1f}", ""]
    times = [f"{mine[clock]:.2f}", f"{theirs[clock]:.2f}", f"{theirs[clock] / mine[clock]:.1f}"]
    return [*times, f"{mine['peak']:.1f}", f"{theirs['peak']:.1f}"]


def training(name: str, work: Figures, facts: Figures, folder: Path, arguments: argparse.Namespace) -> list[str]:
    mine, extra = train(work, folder), []
    if arguments.sketch:
        dtype = {"bf16": "bfloat16", "fp32": "float32"}[json.loads((folder / "work.json").read_bytes())["precision"]]
        extra.append(
            f"{execute(sys.executable, '-B', '-c', SKETCH, arguments.sketch, dtype, name)['seconds_per_step']:.2f}"
        )
    return [
        *beside(mine, trl(name, folder, arguments)),
        f"{mine['estimate']:.1f}",
        f"{mine['rate'] / facts['rate']:.0%}",
        *extra,
    ]


def preparing(name: str, work: Figures, _: Figures, folder: Path, arguments: argparse.Namespace) -> list[str]:
    mine = ours(job(name, work, folder), folder)
    return beside(mine | {"seconds": mine["whole"]}, trl(name, folder, arguments, "prepare"))


def wide(name: str, work: Figures, _: Figures, folder: Path, arguments: argparse.Namespace) -> list[str]:
    mine, api, theirs = train(work, folder), train(work, folder, "api"), trl(name, folder, arguments)
    return [*beside(mine, theirs), f"{api['seconds']:.2f}"]


def using(workload: str, work: Figures, _: Figures, folder: Path, arguments: argparse.Namespace) -> list[str]:
    name = USING[workload][0]
    options = job(workload, work, folder)
    mine, api = (ours(options | {"to": folder / f"{route}.jsonl"}, folder, route) for route in ("cli", "api"))
    batch = arguments.peer_batch or PEER_BATCH[name]
    theirs = None if arguments.alone else peer(arguments.peers, "stock_peer.py", name, folder, batch)
    return [*beside(mine, theirs, "whole"), f"{api['whole']:.2f}"]


def agents(name: str, arguments: argparse.Namespace) -> list[str]:
    """The time is the mean over the seeds, and the return is that of each one's last step."""
    mine, theirs = [], []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as out:
            work = job(name, recipe(name), Path(out)) | {"out": Path(out, "run"), "seed": seed}
            found, summary = ours(work, Path(out)), json.loads(Path(out, "run", "summary.json").read_bytes())
        mine.append(found | {"seconds": summary["train_seconds"], "return": summary["eval"]["return"]})
        if not arguments.alone:
            theirs.append(
                peer(arguments.peers, "sb3_peer.py", name, seed, arguments.threads or SB3_THREADS.get(name, 1))
            )
    first, second = (
        {key: statistics.mean(run[key] for run in side) for key in ("seconds", "peak")} if side else {}
        for side in (mine, theirs)
    )
    return [
        *beside(first, second or None),
        *(", ".join(f"{run['return']:.0f}" for run in side) for side in (mine, theirs)),
    ]


def set_up(name: str, folder: Path, arguments: argparse.Namespace) -> tuple[Figures, Figures]:
    """Write a workload's inputs. Returns its recipe, and facts about the machine."""
    facts = execute(
        sys.executable, HERE / "set_up.py", name, arguments.random or arguments.data, folder, *arguments.set
    )
    return json.loads((folder / "work.json").read_bytes()), facts


def against_checkout(arguments: argparse.Namespace) -> None:
    print_row("Workload", "This, s", "Other, s", "Ratio", "Over the steps", heading=True)
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as place:
            folder, work = Path(place), recipe(name)
            if name not in AGENTS:
                work, facts = set_up(name, folder, arguments)
                work |= {"precision": facts["precision"]}
            print_row(f"`{name}`", *versions.compare(job(name, work, folder), arguments.against, folder))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    known = [*SETS, *(name for names in SETS.values() for name in names), *OTHERS]
    parser.add_argument("workloads", nargs="*", default=["training"], metavar="WORKLOAD", help=", ".join(known))
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data", help="has hh-rlhf/, rt-polarity/")
    parser.add_argument(
        "--random", choices=["0.5B", "1.5B"], help="a random model and made-up rows: no network is used"
    )
    parser.add_argument("--set", action="append", default=[], metavar="OPTION=VALUE", help="change every recipe")
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers", help="the peers' environment, made if needed")
    parser.add_argument("--peer-batch", type=int, help="rows in the peer's pass: try others, and quote its fastest")
    parser.add_argument("--threads", type=int, help="Stable-Baselines3's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="for agents")
    parser.add_argument("--against", type=Path, help="time another checkout of align, in place of the peers")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--sketch", type=Path, help="also time the engine's prototype, from this folder")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "bench", help="where long workloads keep files")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"there is no workload {unknown.pop()}")
    arguments.workloads = [name for given in arguments.workloads for name in SETS.get(given, [given])]
    if arguments.against and set(arguments.workloads) & set(OTHERS):
        parser.error(f"--against does not take {', '.join(OTHERS)}")
    needs_data = set(arguments.workloads) - {*AGENTS, *OTHERS}
    if needs_data and not arguments.random and not (arguments.data / "hh-rlhf").is_dir():
        parser.error(f"{arguments.data} has no hh-rlhf folder: see docs/performance.md")
    return arguments


def main() -> None:
    arguments, shared = parse(), ["align, s", "Peer, s", "Ratio", "align, GiB", "Peer, GiB"]
    if arguments.against:
        against_checkout(arguments)
        return
    if arguments.random:
        os.environ["USE_HUB_KERNELS"] = "NO"  # on a GPU, the peer would fetch some
    tables = [
        (
            (*TRAINING, *HYBRID, *LARGE),
            training,
            ["Estimate, GiB", "Share of the matrix rate", *["Prototype, s"] * bool(arguments.sketch)],
        ),
        (PREPARING, preparing, []),
        (AGENTS, None, ["align's returns", "Peer's"]),
        (WIDE, wide, ["Python API, s"]),
        (USING, using, ["Python API, s"]),
    ]
    for names, measure, columns in tables:
        for place, name in enumerate(name for name in arguments.workloads if name in names):
            if not place:
                print_row("Workload", *shared, *columns, heading=True)
            if measure is None:
                print_row(f"`{name}`", *agents(name, arguments))
                continue
            with tempfile.TemporaryDirectory() as folder:
                work, facts = set_up(name, Path(folder), arguments)
                asked = work | {"precision": facts["precision"]}  # the peers have no auto
                print_row(f"`{name}`", *measure(name, asked, facts, Path(folder), arguments))
                print(f"{name}: {work['precision']}, at most {facts['rate'] / 1e9:.0f} GFLOP/s", file=sys.stderr)
    for name in (name for name in arguments.workloads if name in OTHERS):
        if name in PEAKS:
            subprocess.run([sys.executable, HERE / "peaks.py", name, arguments.runs], check=True)
            continue
        script, *rest = ["agreement.py"] if name == "agreement" else ["sentiment.py", name, arguments.runs]
        if name != "methods":
            peer(arguments.peers, "workloads.py")  # makes the environment
        subprocess.run([sys.executable, HERE / script, *rest, arguments.peers], check=True)


if __name__ == "__main__":
    main()
