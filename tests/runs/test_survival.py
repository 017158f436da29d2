"""Runs are killed for real, in forked processes."""

import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import align
import align.cli
from align import UserError
from align.options import PPOOptions, resolve
from align.trainers import PPOTrainer
from tests import tiny
from tests.runs.test_loop import learners, length, results, run

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and /proc"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def forked(work):
    def begin():
        torch.set_num_threads(
            1
        )  # torch rebuilds its pool after a fork, and Transformers' loading threads race to do it
        work()

    child = multiprocessing.get_context("fork").Process(target=begin)
    child.start()
    return child


def lines(folder):
    return (folder / "metrics.jsonl").read_bytes().count(b"\n") if (folder / "metrics.jsonl").exists() else 0


def wait_for_line(child, folder, count):
    while lines(folder) < count:
        assert child.is_alive()
        time.sleep(0.001)


@pytest.mark.parametrize("name", ["reward", "ppo", "agent ppo", "dqn"])
def test_five_kills_one_inside_a_save_change_nothing(name, base_model):
    make, kind, given = learners(base_model)[name]
    given |= (
        {"steps": 30, "eval_every": 4, "eval_fraction": 0.6} if "model" in given else {"steps": 4000, "eval_every": 500}
    )
    whole = run(make, resolve(kind, given | {"out": "whole"}))
    total, folder, dice = lines(Path("whole")), Path("killed"), random.Random(0)
    options = resolve(kind, given | {"out": folder, "checkpoint_minutes": 0})

    def die_while_saving():
        save, calls = torch.save, []

        def half(state, path):
            save(state, path)
            calls.append(path)
            if len(calls) > 2 and "last" in path.name:
                os.truncate(path, path.stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)

        torch.save = half
        run(make, options)

    (child := forked(die_while_saving)).join()
    assert child.exitcode == -signal.SIGKILL
    for _ in range(4):
        wait_for_line(child := forked(lambda: run(make, options)), folder, lines(folder) + dice.randint(1, total // 10))
        time.sleep(dice.random() * 0.02)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    resumed = run(make, options)
    assert (resumed["eval"], resumed["best_step"]) == (whole["eval"], whole["best_step"])
    assert results(folder) == results(Path("whole"))
    assert {file.name for file in (folder / "checkpoints").iterdir()} == {"last.pt"}


def test_sigterm_asks_for_a_checkpoint():
    child = forked(lambda: sys.exit(align.cli.main(["agent", "bandit", "--env", "Bandit", "--steps", "1000000"])))
    wait_for_line(child, Path("runs/agent"), 5)
    child.terminate()
    child.join()
    assert child.exitcode == 130
    assert torch.load("runs/agent/checkpoints/last.pt")["learner"]["done"] == lines(Path("runs/agent"))


def test_a_disk_that_fills_leaves_the_last_checkpoint_whole(base_model):
    """A limit on a file's size makes writes fail as a full disk does."""
    import resource

    given = {"model": base_model, "data": tiny.pairs(), "steps": 2, "out": "run"}
    align.train_reward(**given)
    before = Path("run/checkpoints/last.pt").read_bytes()

    def extend():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
        with pytest.raises(UserError, match=r"last\.pt cannot be written"):
            align.train_reward(**given | {"steps": 4})

    (child := forked(extend)).join()
    assert child.exitcode == 0
    assert Path("run/checkpoints/last.pt").read_bytes() == before
    assert json.loads(Path("run/summary.json").read_text())["status"] == "failed"
    assert align.train_reward(**given | {"steps": 4})["steps"] == 4


def test_steps_leave_no_objects_behind(base_model):
    trainer = PPOTrainer(PPOOptions(model=base_model, data=tiny.pairs(), reward=length, max_new_tokens=3, batch_size=2))

    def objects_after(steps):
        for _ in range(steps):
            trainer.step()
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(10)
    assert objects_after(60) - settled < 30
