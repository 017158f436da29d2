import json
import signal
from functools import partial
from pathlib import Path

import filelock
import pytest
import torch
import yaml

import align
from align import UserError, runs
from align.agents import make_agent
from align.options import (
    AgentOptions,
    DPOOptions,
    GRPOOptions,
    PPOOptions,
    RewardOptions,
    RLOOOptions,
    SFTOptions,
    resolve,
)
from align.options.stored import product_folder
from align.report import review
from align.trainers import DPOTrainer, GRPOTrainer, PPOTrainer, RewardTrainer, RLOOTrainer, SFTTrainer
from tests import tiny

AGENT = {"algorithm": "bandit", "env": "Bandit", "steps": 20, "out": "run"}


def run(make, options):
    return runs.run(make, options, review)


def length(response):
    return len(response)


def learners(model):
    language = {"model": model, "data": tiny.pairs(20), "steps": 6, "batch_size": 5, "learning_rate": 1e-3}
    ppo = language | {"reward": length, "max_new_tokens": 5, "kl_target": 0.1, "epochs": 2}
    agent = {
        "env": "Pendulum-v1",
        "steps": 900,
        "eval_episodes": 1,
        "hidden": [8],
        "env_options": {"max_episode_steps": 150},
    }
    return {
        "reward": (RewardTrainer, RewardOptions, language),
        "ppo": (PPOTrainer, PPOOptions, ppo),
        "ppo in bf16": (PPOTrainer, PPOOptions, ppo | {"precision": "bf16"}),
        "ppo with LoRA": (PPOTrainer, PPOOptions, ppo | {"precision": "bf16", "lora_rank": 2}),
        "ppo in 4 bits": (PPOTrainer, PPOOptions, ppo | {"precision": "bf16", "lora_rank": 2, "load_in_4bit": True}),
        "sft in fp16": (SFTTrainer, SFTOptions, language | {"precision": "fp16"}),
        "sft": (SFTTrainer, SFTOptions, language),
        "dpo in bf16": (DPOTrainer, DPOOptions, language | {"precision": "bf16"}),
        "grpo": (GRPOTrainer, GRPOOptions, ppo),
        "rloo": (RLOOTrainer, RLOOOptions, ppo),
        "agent ppo": (make_agent, AgentOptions, agent | {"algorithm": "ppo", "envs": 2, "horizon": 64}),
        "td3": (
            make_agent,
            AgentOptions,
            agent | {"algorithm": "td3", "warm_up": 50, "train_every": 7, "replay_size": 200},
        ),
        "dqn": (
            make_agent,
            AgentOptions,
            agent | {"algorithm": "dqn", "env": "CartPole-v1", "tuned": False, "warm_up": 10, "target_every": 37},
        ),
    }


def failing(make, after, fail):
    def made(options):
        learner, calls = make(options), []
        step = learner.step

        def counted():
            calls.append(None)
            if len(calls) == after:
                fail()
            return step()

        learner.step = counted
        return learner

    return made


def results(folder):
    lines = [
        {name: value for name, value in line.items() if name != "seconds"}
        for line in tiny.read_rows(folder / "metrics.jsonl")
    ]
    samples = (folder / "samples.jsonl").read_bytes() if (folder / "samples.jsonl").exists() else None
    return lines, samples, next(product_folder(folder).glob("*.safetensors")).read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", list(learners(None)))
def test_a_resumed_run_equals_an_unbroken_one(name, base_model):
    make, kind, given = learners(base_model)[name]
    whole = run(make, resolve(kind, given | {"out": "whole"}))
    options = resolve(kind, given | {"out": "broken"})
    with pytest.raises(KeyboardInterrupt):  # it saves step 3
        run(failing(make, 3, lambda: signal.raise_signal(signal.SIGINT)), options)
    assert json.loads(Path("broken/summary.json").read_text())["status"] == "interrupted"
    with pytest.raises(ZeroDivisionError):  # it logs step 4, and saves nothing
        run(failing(make, 2, lambda: 1 / 0), options)
    assert len(tiny.read_rows(Path("broken/metrics.jsonl"))) == 4
    assert run(make, options)["eval"] == whole["eval"]
    assert results(Path("broken")) == results(Path("whole"))


def test_the_folder_holds_what_the_manual_says_and_its_recipe_repeats_the_run(base_model):
    data = tiny.write_rows(Path("pairs.jsonl"), tiny.pairs())
    summary = align.train_reward(model=base_model, data=data, steps=3, out="run")
    assert {"recipe.yaml", "metrics.jsonl", "summary.json", "model", "checkpoints"} <= {
        p.name for p in Path("run").iterdir()
    }
    assert json.loads(Path("run/summary.json").read_text()) == summary
    assert (summary["format"], summary["status"]) == (2, "finished")
    assert summary["train_seconds"] > 0
    assert [line["step"] for line in tiny.read_rows(Path("run/metrics.jsonl"))] == [1, 2, 3]
    assert yaml.safe_load(Path("run/recipe.yaml").read_text())["batch_size"] == 8
    align.train_reward(recipe="run/recipe.yaml", out="again")
    assert results(Path("again")) == results(Path("run"))


def test_another_run_in_out_is_refused_and_left_alone():
    summary, before = align.train_agent(**AGENT), snapshot("run")
    assert align.train_agent(**AGENT | {"checkpoint_minutes": 1}) == summary
    with pytest.raises(UserError, match=r"another run \(--seed was 0, and is now 1\)"):
        align.train_agent(**AGENT | {"seed": 1})
    with pytest.raises(UserError, match="Nope"):
        align.train_agent(**AGENT | {"env": "Nope-v0", "restart": True})
    assert snapshot("run") == before


def test_restart_begins_afresh_and_keeps_the_users_own_files():
    align.train_agent(**AGENT)
    Path("run/notes.txt").write_text("mine")
    align.train_agent(**AGENT | {"steps": 5, "restart": True})
    assert len(tiny.read_rows(Path("run/metrics.jsonl"))) == 5
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("restart", [False, True])
def test_a_folder_that_is_not_a_run_is_never_written_to(restart):
    Path("run/model").mkdir(parents=True)
    Path("run/summary.json").write_text('{"someone": "else"}')
    with pytest.raises(UserError, match="not an align run"):
        align.train_agent(**AGENT, restart=restart)
    assert list(snapshot("run")) == [Path("run/summary.json")]


def test_a_run_cannot_discard_its_own_input(base_model):
    align.train_reward(model=base_model, data=tiny.pairs(), steps=1, out="run")
    with pytest.raises(UserError, match="--model run is part of --out"):
        align.train_reward(model="run", data=tiny.pairs(), steps=1, out="run", restart=True)


@pytest.mark.parametrize("in_memory", [False, True])
def test_changed_data_is_not_taken_for_the_same_run(base_model, in_memory):
    def train(rows):
        align.train_reward(
            model=base_model, data=rows if in_memory else tiny.write_rows(Path("p.jsonl"), rows), steps=1, out="run"
        )

    train(tiny.pairs(10))
    with pytest.raises(UserError, match="content of --data has changed"):
        train(tiny.pairs(11))


def test_two_runs_cannot_write_one_folder():
    Path("run").mkdir()
    with filelock.FileLock("run/.lock"), pytest.raises(UserError, match="Another run is writing"):
        align.train_agent(**AGENT)


def test_a_failed_save_leaves_the_last_checkpoint_whole(monkeypatch):
    save = torch.save

    def filling(state, path):
        save(state, path)
        if state.get("learner", {}).get("done") == 3:
            path.write_bytes(b"half")
            raise RuntimeError("file write failed")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", filling)
        with pytest.raises(UserError, match="disk full"):
            align.train_agent(**AGENT, checkpoint_minutes=0)
    assert torch.load("run/checkpoints/last.pt")["learner"]["done"] == 2
    assert align.train_agent(**AGENT)["steps"] == 20


def scaled(log_ratio, weight):
    return log_ratio * weight


def from_a_table(weight):
    table = {"weights": [weight]}
    return lambda log_ratio: log_ratio * table["weights"][0]


class Scaled:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, log_ratio):
        return log_ratio * self.weight


@pytest.mark.parametrize(
    "make", [lambda w: partial(scaled, weight=w), lambda w: lambda log_ratio: log_ratio * w, Scaled, from_a_table]
)
def test_a_function_that_holds_other_values_is_another_run(make):
    options = {"env": "Bandit", "steps": 8, "out": "run"}
    assert align.train_agent("ppo", loss=make(1), **options) == align.train_agent("ppo", loss=make(1), **options)
    with pytest.raises(UserError, match="content of --loss has changed"):
        align.train_agent("ppo", loss=make(2), **options)
