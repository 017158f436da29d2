"""Make the tiny runs that tests/stored keeps of a release, which every later release must open, resume and extend.

With the release installed: python scripts/store_runs.py tests/stored/format-N.tar.xz

Each run is stored twice: `finished/NAME`, and `interrupted/NAME` as Ctrl-C left it. `commands.json` has what was typed.
Pages are left out, since each holds a copy of Plotly.
"""

import contextlib
import json
import signal
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from align.cli import main
from align.runs import RunFolder

sys.path.append(str(Path(__file__).parents[1]))

from tests import tiny

COMMON = "--model base --data pairs.jsonl --precision fp32 --batch-size 4 --eval-fraction 0.3 --eval-every 2"
ONLINE = f"{COMMON} --steps 4 --max-new-tokens 6 --eval-size 8 --reward rewards.py:letters"
COMMANDS = {
    "sft": f"sft {COMMON}",
    "reward": f"reward {COMMON} --steps 4",
    "dpo": f"dpo {COMMON} --steps 4",
    "ppo": f"ppo {ONLINE}",
    "grpo": f"grpo {ONLINE}",
    "rloo": f"rloo {ONLINE} --learning-rate 1e-3",
    "lora-reward": f"reward {COMMON} --steps 4 --lora-rank 2",
    "lora-ppo": f"ppo {ONLINE.replace('rewards.py:letters', 'finished/lora-reward')} --lora-rank 2",
    "chain": "run chain.yaml",
    "agent": "agent ppo --env GridWorld --no-tuned --steps 512 --horizon 16 --hidden 8 --eval-episodes 2",
}
CHAIN = """\
model: base
data: pairs.jsonl
precision: fp32
batch_size: 4
steps: 4
max_new_tokens: 6
eval_size: 8
eval_fraction: 0.3
stages:
  sft:
  reward:
    model: ${sft}
  ppo:
    model: ${sft}
    reward: ${reward}
  eval:
    model: ${ppo}
"""


@contextlib.contextmanager
def ctrl_c_after(steps: int) -> Iterator[None]:
    log = RunFolder.log

    def counting(folder: RunFolder, name: str, rows: Any) -> None:
        nonlocal steps
        log(folder, name, rows)
        if name == "metrics.jsonl" and (steps := steps - 1) == 0:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(RunFolder, "log", counting):
        yield


def make_runs() -> None:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
    tiny.write_model(Path("base"), "llama", tiny.CHATML, **sizes)
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(30))
    Path("rewards.py").write_text("def letters(response):\n    return sum(map(str.islower, response))\n")
    Path("chain.yaml").write_text(CHAIN)
    Path("commands.json").write_text(json.dumps(COMMANDS, indent=2))
    for name, command in COMMANDS.items():
        assert main([*command.split(), "--out", f"finished/{name}"]) == 0
        with ctrl_c_after(10 if name == "chain" else 2):  # the chain is then in its third stage
            assert main([*command.split(), "--out", f"interrupted/{name}"]) == 130


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if entry.name.endswith("report.html") else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_runs()
        with tarfile.open(target, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)
