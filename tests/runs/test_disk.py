"""What a run keeps on disk, and that it needs no more."""

import shutil
from pathlib import Path

import pytest
import torch

import align
from align import UserError, algorithms
from align.runs.checkpoints import Checkpoints
from align.stored.manifest import own_files
from tests import architectures, tiny


def kept(run="run"):
    return sorted(path.name for path in Path(run, "checkpoints").glob("*"))


def best_at_step_one(command, monkeypatch):
    monkeypatch.setattr(algorithms.find(command).trainer_class, "validate", lambda self: {"score": -self.done})


def saved_weights():
    return {
        file: file.read_bytes()
        for name in ("model", "adapter")
        for file in own_files(Path("run", name))
        if file.suffix == ".safetensors"
    }


@pytest.mark.parametrize(
    ("command", "family", "changes"),
    [
        ("sft", "qwen3_moe", {}),
        ("sft", "llama", {"lora_rank": 2}),
        ("dpo", "gpt2", {"lora_rank": 2, "load_in_4bit": True}),
        ("reward", "llama", {}),  # its embedding gains a row for the pad token
        ("reward", "lfm2", {}),
        ("reward", "llama", {"lora_rank": 2}),
    ],
)
def test_the_best_weights_are_kept_once_and_still_win_after_an_extension(command, family, changes, monkeypatch):
    best_at_step_one(command, monkeypatch)
    given = {"model": architectures.write(Path("start"), family), "data": tiny.pairs(), "eval_data": "none"}
    given |= {"out": "run", "eval_every": 1, "learning_rate": 1e-2} | changes
    train = getattr(align, f"train_{command}")
    assert train(**given, steps=2)["best_step"] == 1
    assert kept() == ["last.pt"]
    first = saved_weights()
    assert train(**given, steps=4)["best_step"] == 1
    assert saved_weights() == first != {}
    assert kept() == ["last.pt"]


def test_an_extension_says_so_if_the_best_weights_have_gone(chat_model, monkeypatch, capsys):
    best_at_step_one("sft", monkeypatch)
    given = {"model": chat_model, "data": tiny.pairs(), "eval_data": "none", "out": "run", "eval_every": 1}
    align.train_sft(**given, steps=2)
    shutil.copy(chat_model / "model.safetensors", "run/model")
    assert align.train_sft(**given, steps=4)["best_step"] == 3
    assert "no longer holds the weights of step 1" in capsys.readouterr().err


def test_a_best_step_that_is_the_last_is_never_written_apart(chat_model, monkeypatch):
    monkeypatch.setattr(Checkpoints, "save_best", lambda *_: pytest.fail("it wrote a second copy"))
    assert align.train_sft(model=chat_model, data=tiny.pairs(), steps=2, eval_fraction=0.5)["best_step"] == 2


def test_a_finished_run_says_what_it_keeps_and_can_do_without(chat_model, monkeypatch, capsys):
    monkeypatch.setattr("align.runs.loop.WORTH_TELLING", 0)
    given = {"model": chat_model, "data": tiny.pairs(), "eval_data": "none", "steps": 1, "out": "run"}
    align.train_sft(**given)
    assert "only so that the run can be extended. To do without" in capsys.readouterr().err
    Path("run/checkpoints/notes.txt").touch()
    align.train_sft(**given, keep_checkpoint=False)
    assert kept() == ["notes.txt"]
    align.train_sft(**given | {"out": "lean"}, keep_checkpoint=False)
    assert not Path("lean/checkpoints").exists()
    with pytest.raises(UserError, match="its checkpoint is gone"):
        align.train_sft(out="lean", data=tiny.pairs(), steps=2)


def test_a_checkpoint_cannot_name_shards_outside_its_folder():
    Path("run/checkpoints").mkdir(parents=True)
    torch.save({"learner": {"in shards": "../..", "key": "0", "shape": [1]}}, "run/checkpoints/last.pt")
    with pytest.raises(UserError, match=r"is damaged: it names \.\./\.\."):
        Checkpoints(Path("run")).load()
