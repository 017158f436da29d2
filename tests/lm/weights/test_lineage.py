"""What LoRA taught a model survives bf16, wherever its run is used."""

import math
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers

import align
from align import lm
from align.lm.backends import CPUBackend
from align.lm.weights.low_rank import add_frozen_update, round_once
from align.lm.weights.updates import LowRankUpdate
from align.records import Group, Reply
from align.system import processes
from align.trainers import SFTTrainer
from tests import tiny
from tests.runs.test_stored import unpack
from tests.test_processes import on_two

REPLIES = torch.randint(3, 250, (8, 24), generator=torch.Generator().manual_seed(0)).tolist()
GROUPS = [Group([5, 6, 7], tuple(map(Reply, REPLIES)))]
BF16 = {"dtype": torch.bfloat16}
LORA = {"lora_rank": 2, "precision": "bf16", "learning_rate": 1e-3}


def logp(model):
    return lm.infer(model, GROUPS, "logp").logp


def scores(model):
    return lm.infer(model, GROUPS, "scores").scores


def write_base(architecture="llama", **settings):
    """Its weights are exact in bf16, as those of most published models are."""
    tiny.write_model(Path("base"), architecture, tiny.CHATML, **settings)
    tiny.stock("base").to(torch.bfloat16).save_pretrained("base")
    return "base"


def train(command, model, out, **changes):
    """Returns the run's trainer, with the weights that it exported."""
    options = {"model": model, "data": tiny.pairs(), "eval_data": "none", "steps": 3} | LORA | changes
    getattr(align, f"train_{command}")(out=out, **options)
    trainer = tiny.trainer(command, **options)
    trainer.load_state_dict(torch.load(f"{out}/checkpoints/last.pt")["learner"])
    return trainer


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom"])
def test_a_run_loads_in_bf16_exactly_as_it_was_trained_and_so_does_a_run_on_that(architecture):
    first = train("sft", write_base(architecture), "first")
    second = train("sft", "first", "second", seed=1)
    for trainer, name in ((first, "first"), (first, "first/model"), (second, "second")):
        loaded = tiny.policy(name, **BF16)
        assert loaded.trunk.dtype == torch.bfloat16
        assert torch.equal(logp(loaded), logp(trainer.policy))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_shift_that_merging_into_bf16_would_lose_survives(precision, architecture):
    """The rows are many, because bf16's own noise in each is larger than the shift."""
    rows, base = tiny.pairs(1500), write_base(architecture, initializer_range=0.05)
    options = {"data": rows, "eval_data": "none", "steps": 4, "lora_rank": 2, "learning_rate": 4e-6}
    align.train_sft(model=base, precision=precision, out="run", **options)
    groups = [row.group for row in tiny.trainer("sft", base, data=rows).training]

    def shift(name, **hardware):
        after, before = (lm.infer(tiny.policy(each, **hardware), groups, "logp").logp for each in (name, base))
        return float((after - before).sum())

    true = shift("run")
    tiny.stock("run/model").to(torch.bfloat16).save_pretrained(shutil.copytree("base", "rounded"))
    assert shift("rounded", **BF16) < 0.6 * true
    assert tiny.policy("run", **BF16).trunk.dtype == torch.bfloat16
    assert shift("run", **BF16) == pytest.approx(true, rel=0.2)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_below_bf16s_last_place_still_moves_a_layers_mean(dtype, decoding, bias):
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(256, 256, bias)).to(dtype).requires_grad_(False)
    backend = CPUBackend(tiny.hardware())
    backend.prepare(layer)
    x, down = torch.rand(2, 512, 256).to(dtype), torch.full((32, 256), 2**-7, dtype=dtype)
    with backend.sampling(layer) if decoding else nullcontext():
        before = layer(x).float()
        add_frozen_update(layer[0], LowRankUpdate(down, torch.zeros(256, 32, dtype=dtype)), dtype)
        torch.testing.assert_close(layer(x), before.to(dtype))
        add_frozen_update(layer[0], LowRankUpdate(down, torch.full((256, 32), 2**-19, dtype=dtype)), dtype)
        assert float((layer(x).float() - before).mean()) == pytest.approx(2**-14, rel=0.1)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_rounding_once_gives_pefts_gradients(architecture):
    base, gradients = write_base(architecture), []
    for ours in (False, True):
        trainer = tiny.trainer("sft", base, lora_rank=2)
        for layer in trainer.policy.trunk.adapted if ours else ():
            round_once(layer)
        trainer.step(), trainer.step()
        gradients.append(tiny.moments(trainer.optimiser))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def train_sharded_with_and_without_the_base():
    options = {"model": "first", "data": tiny.pairs(), "steps": 2, "shard": True} | LORA
    align.train_sft(**options, out="before")
    export = SFTTrainer.export

    def once_the_base_has_gone(trainer, folder):
        processes.on_main(shutil.rmtree)("first")
        export(trainer, folder)

    SFTTrainer.export = once_the_base_has_gone
    align.train_sft(**options, out="after")


def test_a_sharded_run_on_an_earlier_adapter_exports_from_memory_too():
    train("sft", write_base(), "first", learning_rate=1e-2)
    on_two(train_sharded_with_and_without_the_base)
    torch.testing.assert_close(logp(tiny.policy("after")), logp(tiny.policy("before")), atol=0.05, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_a_reward_model_loads_in_bf16_as_it_was_trained(architecture):
    base = str(tiny.write_model(Path("base"), architecture, pad_token_id=2))
    trainer = train("reward", base, "run", learning_rate=1e-2)
    loaded = tiny.scorer("run", **BF16)
    assert loaded.trunk.dtype == torch.bfloat16
    assert scores(loaded).abs().mean() > 0.01
    assert torch.equal(scores(loaded), scores(trainer.model))


@pytest.mark.parametrize("fate", ["gone", "retrained", "reconfigured", "copied alone"])
def test_without_its_base_the_merged_model_runs_in_fp32(fate):
    train("sft", write_base(), "run")
    expected, name = logp(tiny.policy("run")), "run"
    if fate == "gone":
        shutil.rmtree("base")
    elif fate == "retrained":
        write_base(initializer_range=0.1)
    elif fate == "reconfigured":
        transformers.AutoConfig.from_pretrained("base", rms_norm_eps=0.1).save_pretrained("base")
    else:
        name = shutil.copytree("run/model", "alone")
        Path("alone/README.md").unlink()
    assert torch.equal(logp(tiny.policy(name, **BF16)), expected)


def test_the_base_is_found_from_another_working_directory(monkeypatch):
    trainer = train("sft", write_base(), Path("run").absolute())
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert torch.equal(logp(tiny.policy("../run", **BF16)), logp(trainer.policy))


def test_a_stored_run_loads_as_base_and_adapter_and_its_model_alone_in_fp32():
    unpack()
    for load, name in ((tiny.policy, "lora-ppo"), (tiny.scorer, "lora-reward")):
        loaded = load(f"finished/{name}", **BF16)
        assert loaded.trunk.dtype == torch.bfloat16
        assert any("earlier_" in name for name, _ in loaded.named_buffers())
        assert load(shutil.copytree(f"finished/{name}/model", name), **BF16).trunk.dtype == torch.float32
    assert tiny.policy("finished/sft", **BF16).trunk.dtype == torch.bfloat16


@pytest.mark.parametrize("rank", [None, 2])
def test_further_training_starts_from_the_adapter_and_its_reference_has_it(rank):
    first = train("sft", write_base(), "first")
    expected = logp(first.policy) if rank else logp(tiny.policy("first"))
    trainer = tiny.trainer("dpo", "first", nll_coef=0, **LORA | {"lora_rank": rank})
    assert torch.equal(logp(trainer.policy), expected)
    assert trainer.step()["loss"] == pytest.approx(math.log(2), abs=1e-2)
    assert torch.equal(logp(trainer.reference), expected)
    if not rank:
        trainer.export(Path("second"))
        assert torch.equal(logp(tiny.policy("second", **BF16)), logp(trainer.policy))


@pytest.mark.parametrize("fate", ["retrained", "overwritten in place", "gone"])
@pytest.mark.parametrize(("command", "architecture"), [("sft", "llama"), ("sft", "gpt2"), ("reward", "llama")])
def test_a_base_that_changes_during_a_run_is_not_merged_into(command, architecture, fate):
    tiny.write_model(Path("base"), architecture)
    other = tiny.write_model(Path("other"), architecture, initializer_range=0.1)
    trainer = tiny.trainer(command, "base", lora_rank=2, learning_rate=1e-2)
    trainer.step(), trainer.step()
    load, outputs = (tiny.policy, logp) if command == "sft" else (tiny.scorer, scores)
    trained = outputs(trainer.optimiser.model)
    if fate == "retrained":
        tiny.write_model(Path("base"), architecture, initializer_range=0.1)
    elif fate == "gone":
        shutil.rmtree("base")
    else:
        shutil.copyfile(other / "model.safetensors", "base/model.safetensors")
    trainer.export(Path("saved"))
    torch.testing.assert_close(outputs(load("saved")), trained, atol=1e-4, rtol=0)


def test_an_export_from_memory_has_the_earlier_adapters_and_does_not_claim_the_new_base():
    train("sft", write_base(), "first", learning_rate=1e-2)
    trainer = tiny.trainer("sft", "first", **LORA)
    trainer.step()
    trainer.export(Path("before"))
    record = Path("before/adapter/align.json").read_text().splitlines()[1]
    train("sft", "base", "first", seed=1, restart=True)
    trainer.export(Path("after"))
    assert Path("after/adapter/align.json").read_text().splitlines()[1] == record
    torch.testing.assert_close(logp(tiny.policy("after")), logp(tiny.policy("before")), atol=0.05, rtol=0)


def test_a_whole_critic_from_a_lora_reward_model_is_not_rounded(chat_model):
    align.train_reward(model=chat_model, data=tiny.pairs(), steps=1, lora_rank=2, out="reward")
    trainer = tiny.trainer("ppo", chat_model, reward="reward", precision="bf16")
    assert (trainer.policy.trunk.dtype, trainer.critic.trunk.dtype) == (torch.bfloat16, torch.float32)
    assert trainer.step()["rejected"] == 0
