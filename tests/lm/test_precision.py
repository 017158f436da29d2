"""Models whose attention scores are too large for bf16."""

import pytest
import torch
import transformers

from align import UserError, lm
from align.records import Group, Reply
from align.system import hardware
from align.trainers import memory
from tests import tiny

GROUPS = [Group([5, 6, 7, 8], (Reply(list(range(20, 50))),))]


def write_with_large_scores(folder, query_bias, key_bias, labels=None):
    """A bias on every key shifts a query's scores alike, so in exact arithmetic it changes nothing."""
    kind = {"kind": transformers.AutoModelForSequenceClassification} if labels else {}
    model = tiny.stock(tiny.write_model(folder, "gpt2", labels=labels), **kind)
    with torch.no_grad():
        for layer in model.transformer.h:
            layer.attn.c_attn.bias[:64:8] = torch.tensor([query_bias] * 4 + [key_bias] * 4)
    model.save_pretrained(folder)
    return folder


def error(folder, **settings):
    exact, found = (lm.infer(tiny.policy(folder, **each), GROUPS, "logp").logp for each in ({}, settings))
    return float((exact - found).abs().mean())


def test_auto_takes_fp32_where_bf16_would_spoil_the_results(tmp_path, capsys):
    folder = write_with_large_scores(tmp_path, 5, 3000)
    assert error(folder, dtype=torch.bfloat16) > 0.1
    assert "fp32" not in capsys.readouterr().err
    assert error(folder, dtype=torch.bfloat16, auto_precision=True) == 0
    assert "runs in fp32" in capsys.readouterr().err


def test_so_does_a_reward_model(tmp_path):
    folder = write_with_large_scores(tmp_path, 5, 3000, labels=["score"])
    assert tiny.scorer(folder, dtype=torch.bfloat16, auto_precision=True).trunk.dtype == torch.float32


@pytest.mark.parametrize("rank", [None, 2])
def test_every_role_of_a_run_follows_its_policy(rank, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_fast_bf16", lambda: True)
    trainer = tiny.trainer(
        "ppo", write_with_large_scores(tmp_path / "model", 5, 3000), precision="auto", lora_rank=rank
    )
    assert abs(trainer.step()["kl"]) < 1e-2
    assert {role.trunk.dtype for role in (trainer.policy, trainer.reference, trainer.critic)} == {torch.float32}


def test_in_bf16_large_scores_are_not_rounded(tmp_path, monkeypatch):
    folder = write_with_large_scores(tmp_path, 64, 64)
    model = tiny.stock(folder)
    with torch.no_grad():  # the large numbers are now constants, which bf16 holds exactly
        for layer in model.transformer.h:
            layer.attn.c_attn.weight[:, :64:8] = 0
    model.save_pretrained(folder)
    unrounded = error(folder, dtype=torch.bfloat16)
    monkeypatch.setattr(lm.probes.packing, "LARGE_SCORE", float("inf"))
    assert unrounded < 0.05 < error(folder, dtype=torch.bfloat16)


def test_an_ordinary_model_stays_in_bf16(chat_model):
    assert tiny.policy(chat_model, dtype=torch.bfloat16, auto_precision=True).trunk.dtype == torch.bfloat16


@pytest.mark.parametrize("moved", ["model", "reward"])
def test_a_run_is_estimated_again_when_a_model_moves_to_fp32(moved, base_model, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_fast_bf16", lambda: True)
    large = write_with_large_scores(tmp_path / "large", 5, 3000, labels=["score"] if moved == "reward" else None)
    given = {"model": base_model, "precision": "auto", "micro_tokens": 64} | {moved: large}
    in_bf16 = tiny.trainer("grpo", **given | {"precision": "bf16"}).planner.best_fit(limit=1).total
    monkeypatch.setattr(hardware.Hardware, "memory", lambda _: (in_bf16 + 1) / memory.TOLERANCE)
    assert tiny.trainer("grpo", **given | {"precision": "bf16"}).step()["rejected"] == 0
    with pytest.raises(UserError, match="does not fit"):
        tiny.trainer("grpo", **given)
