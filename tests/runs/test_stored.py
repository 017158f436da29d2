"""The runs that earlier releases stored still open, resume and extend. scripts/store_runs.py made them."""

import json
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import align
from align.cli import main
from align.data.rendering.decoding import Decoder
from tests import tiny

ARCHIVE = Path(__file__).parents[1] / "stored" / "format-1.tar.xz"
POLICIES = ["sft", "dpo", "ppo", "grpo", "rloo", "lora-ppo"]
REWARD_MODELS = ["reward", "lora-reward"]
NAMES = [*POLICIES, *REWARD_MODELS, "chain", "agent"]


def unpack():
    """Puts the stored runs and their inputs in the working directory. Returns each run's command, as it was typed."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")
    return {name: command.split() for name, command in json.loads(Path("commands.json").read_text()).items()}


@pytest.fixture(autouse=True)
def commands(in_an_empty_folder):
    return unpack()


def last_to_train(folder):
    return Path(folder, "ppo") if Path(folder).name == "chain" else Path(folder)


def weights(folder):
    return safetensors.torch.load_file(next(last_to_train(folder).glob("model/*.safetensors")))


def metrics(folder):
    return tiny.read_rows(last_to_train(folder) / "metrics.jsonl")


def test_every_stored_run_is_tested(commands):
    assert set(commands) == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_gives_a_report_and_figures(name):
    for state in ("finished", "interrupted"):
        assert align.make_report(f"{state}/{name}").stat().st_size > 0
    judge = {"reward": "rewards.py:letters"} if name in ("sft", "dpo", "ppo", "grpo", "rloo") else {}
    sizes = {"episodes": 2} if name == "agent" else {"max_new_tokens": 6}
    found = align.evaluate(model=str(last_to_train(f"finished/{name}")), **judge, **sizes)
    assert {"return", "accuracy", "win_rate"} & set(found)


@pytest.mark.parametrize("name", POLICIES)
def test_a_stored_policy_starts_a_new_run(name):
    summary = align.train_sft(model=f"finished/{name}", data="pairs.jsonl", steps=1, eval_fraction=0.3, out="next")
    stored = json.loads(Path("finished/sft/summary.json").read_text())
    assert summary["eval"]["loss_before"] == pytest.approx(stored["eval"]["loss"], abs=0.1)


@pytest.mark.parametrize("name", REWARD_MODELS)
def test_a_stored_reward_model_prefers_what_it_was_taught_to(name):
    rows = [{"prompt": "film 1 is", "response": f"a {word} story 1"} for word in ("good", "bad")]
    good, bad = align.score(reward=f"finished/{name}", data=rows, precision="fp32")
    assert good["score"] > bad["score"]


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_run_is_left_as_it_is_by_its_command_and_by_its_recipe(name, commands):
    folder = f"finished/{name}"
    before = metrics(folder), weights(folder)
    assert main([*commands[name], "--out", folder]) == 0
    assert main(["run", f"{folder}/recipe.yaml"]) == 0
    assert metrics(folder) == before[0]
    torch.testing.assert_close(weights(folder), before[1], atol=0, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_recipe_runs_again_in_another_folder(name):
    assert main(["run", f"finished/{name}/recipe.yaml", "--out", f"again/{name}"]) == 0
    assert len(metrics(f"again/{name}")) == len(metrics(f"finished/{name}"))


@pytest.mark.parametrize("name", NAMES)
def test_an_interrupted_run_ends_where_its_finished_twin_did(name, commands, monkeypatch):
    def as_the_twin_was_rewarded(decoder, ids):
        """0.1.0 hid special tokens from rewards, and a random model samples them."""
        return ["" if piece in ("<s>", "<|im_start|>") else piece for piece in pieces(decoder, ids)]

    pieces = Decoder.pieces
    monkeypatch.setattr(Decoder, "pieces", as_the_twin_was_rewarded)
    assert main([*commands[name], "--out", f"interrupted/{name}"]) == 0
    resumed, unbroken = metrics(f"interrupted/{name}"), metrics(f"finished/{name}")
    for column in ("step", "learning_rate"):
        assert [line.get(column) for line in resumed] == [line.get(column) for line in unbroken]
    torch.testing.assert_close(weights(f"interrupted/{name}"), weights(f"finished/{name}"), atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("state", ["finished", "interrupted"])
@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_takes_more_steps(name, state, commands):
    folder, steps = f"{state}/{name}", 1024 if name == "agent" else 8
    before = metrics(folder)
    assert main([*commands[name], "--out", folder, "--ppo.steps" if name == "chain" else "--steps", str(steps)]) == 0
    after = metrics(folder)
    assert after[: len(before)] == before
    assert after[-1]["step"] == steps
