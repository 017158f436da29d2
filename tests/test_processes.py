"""Two CPU processes over gloo, on loopback."""

import atexit
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist

import align
from align import lm
from align.checks.game import TokenGame
from align.errors import OverBudget
from align.options import PPOOptions, as_recipe
from align.records import Group, Reply
from align.runs.checkpoints import Checkpoints
from align.system import processes
from align.trainers import PPOTrainer
from tests import tiny
from tests.runs.test_survival import lines

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="FSDP on CPUs needs gloo's collectives")

UNEQUAL = [row | {"chosen": row["chosen"] * (1 + n % 5)} for n, row in enumerate(tiny.pairs(30))]
BATCHES = {"unequal": {"batch_size": 5, "micro_tokens": 30}, "one gets none": {"batch_size": 1}}
CASES = [
    (command, shard, rank, batch)
    for command in tiny.TRAINERS
    for shard in (False, True)
    for rank in (None, 2)
    for batch in BATCHES
]
EVIDENCE_CASES = [("sft", False, None), ("sft", True, None), ("sft", True, 2), ("dpo", True, None)]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def fail_if_the_groups_threads_run():
    """One that outlives Python can abort a run that had finished."""
    if any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        os._exit(3)


def joined(rank, port, work, *arguments):
    atexit.register(fail_if_the_groups_threads_run)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    work(*arguments)
    assert dist.get_world_size() == processes.count() == 2


def on_two(work, *arguments):
    torch.multiprocessing.spawn(joined, (free_port(), work, *arguments), nprocs=2)


def two_steps(model, reward, command, shard, rank, batch):
    """The gradients, in Adam's first moments, and the last step's metrics."""
    given = {"data": UNEQUAL, "shard": shard, "lora_rank": rank, "learning_rate": 1e-4} | BATCHES[batch]
    given |= {"reward": reward, "kl_target": 1e-3} if command in ("ppo", "grpo", "rloo") else {}
    trainer = tiny.trainer(command, model, gradient_checkpointing=batch == "unequal", **given)
    trainer.optimiser.model.micro_tokens += 25 * int(os.environ.get("RANK", 0))  # GPUs differ in their free memory
    metrics = [trainer.step() for _ in range(2)][-1]
    optimisers = [trainer.optimiser, *([trainer.critic_optimiser] if command == "ppo" else [])]
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return torch.cat([tiny.moments(each) for each in optimisers]), numbers


def evidence(model, command, shard, rank):
    """The figures and the replies at the end of a run."""
    trainer = tiny.trainer(command, model, shard=shard, lora_rank=rank, eval_fraction=0.2)
    trainer.step()
    previews = trainer.preview()
    results = trainer.conclude()
    replies = [row["response"] for row in (*previews, *results["samples"]) if "held_out" in row]
    return [results[name] for name in ("kl", "drift", "forgetting")], replies


def order_under_unequal_budgets(model):
    policy = tiny.policy(model, micro_tokens=100 + 900 * int(os.environ["RANK"]))
    batch = [Group([first] * size, (Reply([7]),)) for first, size in enumerate((39, 39, 59, 59))]
    assert lm.tight_order(policy, batch, keeps_logits=False) == [2, 0, 3, 1]


def test_processes_with_unequal_budgets_put_a_batch_in_one_order(chat_model):
    on_two(order_under_unequal_budgets, chat_model)


def every_case(model, reward, folder):
    found = {case: two_steps(model, reward, *case) for case in CASES}
    found |= {case: evidence(model, *case) for case in EVIDENCE_CASES}
    held = {}
    for shard in (False, True):
        ppo = tiny.trainer("ppo", model, reward=reward, shard=shard)
        ppo.step()
        tensors = [weight for role in (ppo.policy, ppo.reference, ppo.critic) for weight in role.parameters()]
        tensors += [
            x for each in (ppo.optimiser, ppo.critic_optimiser) for s in each._adam.state.values() for x in s.values()
        ]
        storages = [lm.weights.sharding.local(x).untyped_storage() for x in tensors]
        held[shard] = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    bf16 = [tiny.trainer("ppo", model, shard=True, precision="bf16", lora_rank=rank).step() for rank in (None, 2)]
    torch.save({"found": found, "held": held, "bf16": bf16}, folder / f"{dist.get_rank()}.pt")


@pytest.fixture(scope="module")
def reward(chat_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("reward") / "run"
    align.train_reward(model=chat_model, data=tiny.pairs(), out=out, steps=3, learning_rate=1e-2, lora_rank=2)
    return out


@pytest.fixture(scope="module")
def outcomes(chat_model, reward, tmp_path_factory):
    on_two(every_case, chat_model, reward, folder := tmp_path_factory.mktemp("two"))
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(("command", "shard", "rank", "batch"), CASES)
def test_an_update_on_two_processes_equals_one_on_one(outcomes, chat_model, reward, command, shard, rank, batch):
    gradients, metrics = two_steps(chat_model, reward, command, False, rank, batch)
    (found, first), (_, second) = (each["found"][command, shard, rank, batch] for each in outcomes)
    assert gradients.norm() > 1e-3
    torch.testing.assert_close(found * 10, gradients * 10, atol=1e-5, rtol=1e-5)
    assert first == second == pytest.approx(metrics, abs=1e-4, rel=1e-4)


@pytest.mark.parametrize(("command", "shard", "rank"), EVIDENCE_CASES)
def test_the_evidence_on_two_processes_equals_that_on_one(outcomes, chat_model, command, shard, rank):
    figures, replies = evidence(chat_model, command, False, rank)
    for each in outcomes:
        assert each["found"][command, shard, rank] == (pytest.approx(figures, abs=1e-3), replies)


def test_each_shard_holds_half_of_the_weights_and_optimiser_state(outcomes):
    assert [each["held"][True] / each["held"][False] for each in outcomes] == pytest.approx([0.5, 0.5], abs=0.01)


def test_sharded_bf16_starts_with_no_kl(outcomes):
    assert all(abs(metrics["kl"]) < 1e-4 and metrics["rejected"] == 0 for metrics in outcomes[0]["bf16"])


def run_out_of_memory_once(given):
    forward = lm.Model.forward

    def failing(model, *arguments):
        if processes.rank() == 1 and torch.is_grad_enabled() and lines(Path("runs/sft")) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(model, *arguments)

    lm.Model.forward = failing
    align.train_sft(**given)


def resume(given):
    optimiser, budgets = lm.Optimiser.__init__, []
    lm.Optimiser.__init__ = lambda self, model, *rest: (
        budgets.append(model.micro_tokens) or optimiser(self, model, *rest)
    )
    assert align.train_sft(**given)["status"] == "finished"
    assert budgets == [50]


def test_a_sharded_run_that_runs_out_of_memory_exits_and_resumes_with_half(chat_model):
    given = {"model": chat_model, "data": tiny.pairs(), "steps": 4, "precision": "fp32", "learning_rate": 1e-3}
    sharded = given | {"shard": True, "micro_tokens": 100, "checkpoint_minutes": 0}
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=f"{OverBudget.__name__}|gloo"):
        on_two(run_out_of_memory_once, sharded)
    on_two(resume, sharded)
    whole = align.train_sft(**given, out="whole")
    assert json.loads(Path("runs/sft/summary.json").read_text())["eval"] == pytest.approx(whole["eval"], abs=1e-4)
    torch.testing.assert_close(
        *(tiny.stock(f"{run}/model").state_dict() for run in ("runs/sft", "whole")), atol=1e-4, rtol=0
    )


def sharded_run(given, apart=False):
    """With `apart`, each process has a folder of its own, as on machines that share none."""
    if apart:
        Path(os.environ["RANK"]).mkdir(exist_ok=True)
        os.chdir(os.environ["RANK"])
    align.train_ppo(**given, shard=True)


def sharded_runs(given):
    for out in ("two", "one"):
        sharded_run(given | {"out": out, "steps": 2})
    sharded_run(given | {"out": "two"})
    sharded_run(given | {"out": "from one"})
    sharded_run(given | {"out": "bf16", "precision": "bf16", "lora_rank": 2})
    for steps in (2, 4):
        sharded_run(given | {"out": "apart", "steps": steps}, apart=steps == 2)


def test_shards_are_saved_as_safetensors_and_resume_on_any_number_of_processes():
    model = tiny.write_model(Path("model").absolute(), "llama", tiny.CHATML, dtype="bfloat16")
    tiny.stock(model).to(torch.bfloat16).save_pretrained(model)
    given = tiny.online(model, eval_every=1, eval_fraction=0.4, learning_rate=1e-4)
    for out, steps in (("whole", 2), ("whole", 4), ("from one", 2)):
        align.train_ppo(**given | {"out": out, "steps": steps})
    on_two(sharded_runs, given)

    (shards,) = Path("one/checkpoints").glob("*.shards")
    assert sorted(file.name[:11] + file.suffix for file in shards.iterdir()) == [
        f"shard-0000{number}.safetensors" for number in (1, 2)
    ]
    assert Path("one/checkpoints/last.pt").stat().st_size < sum(file.stat().st_size for file in shards.iterdir()) / 5
    assert [path.name for path in Path("0/apart/checkpoints").iterdir()] == ["last.pt"]
    shutil.copytree("one", "damaged")
    next(Path("damaged/checkpoints", shards.name).iterdir()).unlink()
    with pytest.raises(align.UserError, match="some of its files are missing"):
        align.train_ppo(**given, out="damaged")

    align.train_ppo(**given, out="one")
    expected = tiny.stock("whole/model").state_dict()
    for run in ("two", "one", "from one", "0/apart"):
        torch.testing.assert_close(tiny.stock(f"{run}/model").state_dict(), expected, atol=2e-5, rtol=0)
    merged = peft.PeftModel.from_pretrained(tiny.stock(model).float(), "bf16/adapter").merge_and_unload()
    torch.testing.assert_close(tiny.stock("bf16/model").state_dict(), merged.state_dict(), atol=1e-6, rtol=0)


def node(rank, port, *arguments):
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", f"--node-rank={rank}"]
    command = [sys.executable, *launcher, "--master-addr=127.0.0.1", f"--master-port={port}", "-m", "align", *arguments]
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.PIPE, text=True)


def test_two_nodes_solve_the_token_game_and_after_a_kill_one_process_finishes_it(tmp_path):
    import psutil

    game = TokenGame(tmp_path)
    Path("judge.py").write_text(
        "import torch.distributed as dist\nfrom pathlib import Path\nfrom align.checks import game\n"
        "def reward(responses, tokens):\n"
        "    if dist.is_initialized(): Path(f'{dist.get_rank()}of{dist.get_world_size()}').touch()\n"
        "    return list(map(game.reward, tokens))\n"
    )
    tiny.write_rows(Path("prompts.jsonl"), game.options()["data"] * 2)
    given = game.options() | {"data": "prompts.jsonl", "reward": "judge.py:reward", "batch_size": 2, "group_size": 128}
    given["checkpoint_minutes"] = 0.01
    Path("game.yaml").write_text(json.dumps(as_recipe(PPOOptions(**given))))

    def distance(run):
        trainer = PPOTrainer(PPOOptions(**given))
        trainer.load_state_dict(Checkpoints(Path(run)).load()[0])
        assert trainer.done == 100
        return game.distance(trainer)

    port = free_port()
    for each in [node(rank, port, "run", "game.yaml", "--out", "whole") for rank in range(2)][::-1]:
        _, errors = each.communicate(timeout=120)
        assert each.returncode == 0, errors
    assert sorted(path.name for path in Path().glob("?of?")) == ["0of2", "1of2"]
    assert lines(Path("whole")) == 100
    assert distance("whole") < 0.02

    port = free_port()
    first, second = (node(rank, port, "run", "game.yaml", "--out", "killed", "--shard") for rank in range(2))
    while lines(Path("killed")) < 30:
        assert first.poll() is None, first.stderr.read()
        time.sleep(0.01)
    psutil.Process(second.pid).children()[0].kill()
    assert "another process has gone" in first.communicate(timeout=60)[1]
    second.communicate(timeout=60)
    assert 0 < torch.load("killed/checkpoints/last.pt")["learner"]["done"] < 100
    align.run_recipe("game.yaml", out="killed")
    assert distance("killed") < 0.02


def test_no_thread_outlives_processes_that_meet_before_the_trainers_are_imported():
    """A command reads its run's folder, and so meets the others, first of all."""
    Path("early.py").write_text(
        "import atexit, pathlib\n"
        "atexit.register(lambda: print(*map(pathlib.Path.read_text, pathlib.Path('/proc/self/task').glob('*/comm'))))\n"
        "from align.system import processes\nprocesses.join()\nimport torch.distributed.nn\n"
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run([sys.executable, *launcher, f"--master-port={free_port()}", "early.py"], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"gloo" not in done.stdout


def test_accelerate_launches_a_whole_recipe(chat_model):
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs())
    Path("judge.py").write_text(
        "import torch.distributed as dist\ndef size(response):\n    return len(response) + 100 * dist.get_world_size()"
    )
    stages = {"sample": {}, "reward": {"lora_rank": 2}, "ppo": {"reward": "${reward}", "lora_rank": 2, "shard": True}}
    stages["eval"] = {"model": "${ppo}", "judge": "judge.py:size"}
    shared = {"model": str(chat_model), "data": "pairs.jsonl", "steps": 2, "max_new_tokens": 3}
    Path("chain.yaml").write_text(json.dumps(shared | {"stages": stages}))
    launcher = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={free_port()}",
    ]
    done = subprocess.run(
        [sys.executable, *launcher, "-m", "align", "run", "chain.yaml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The report") == 1
    assert 200 < json.loads(Path("runs/chain/summary.json").read_text())["eval"]["judge_after"] < 300
    assert len(tiny.read_rows(Path("runs/chain/sample.jsonl"))) == 60
