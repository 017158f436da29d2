from pathlib import Path

import pytest
import torch

import align
from align import UserError
from align.cli import main
from align.options import PPOOptions
from align.options.chains import chain, find_recipe
from align.options.recipes import read_recipe
from align.system.hardware import Hardware
from align.trainers import memory
from tests import tiny


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("rank", [None, 4])
def test_what_it_counts_of_weights_and_optimisers_is_what_a_trainer_holds(chat_model, precision, rank):
    ppo = tiny.trainer("ppo", chat_model, precision=precision, lora_rank=rank)
    tensors = [weight for role in (ppo.policy, ppo.reference, ppo.critic) for weight in role.parameters()]
    for optimiser in (ppo.optimiser, ppo.critic_optimiser):
        tensors += [
            x
            for master in optimiser.masters.values()
            for x in (master, master.grad, *optimiser._adam.state[master].values())
        ]
    held = sum({x.data_ptr(): x.nbytes for x in tensors}.values())
    assert sum(list(memory.estimate(ppo.options).parts.values())[:3]) == pytest.approx(held, rel=0.05)


def test_a_run_that_cannot_fit_is_refused_from_its_config_with_what_would(monkeypatch):
    monkeypatch.setattr(Hardware, "memory", lambda _: 24 * 2**30)
    model = tiny.write_real_shape(Path("large"), "1.5B", weights=False)
    with pytest.raises(UserError, match="does not fit") as caught:
        align.train_ppo(**tiny.online(model, precision="bf16"))
    advice = str(caught.value).partition("These would fit:")[2]
    assert "--lora-rank 16:" in advice
    assert "--shard, on 4 processes" in advice
    assert "--micro-tokens 256:" not in advice.replace("checkpointing --micro-tokens", "")
    assert not Path("runs").exists()


def test_a_dry_run_needs_no_weights_and_writes_nothing(capsys):
    tiny.write_real_shape(Path("large"), "7B", weights=False)
    assert main(["sft", "--model", "large", "--data", "rows.jsonl", "--dry-run", "--precision", "bf16"]) == 0
    assert "gradients and optimiser              85.1 GiB" in capsys.readouterr().out  # 7.6B weights, 12 bytes each
    assert [path.name for path in Path().iterdir()] == ["large"]


def test_a_gpus_budget_follows_its_free_memory_and_the_24_gb_recipe_fits(monkeypatch):
    model, path = tiny.write_real_shape(Path("large"), "1.5B", weights=False), find_recipe("helpful-lora-24gb")
    monkeypatch.setattr(Hardware, "of", lambda _: Hardware(torch.device("cuda"), torch.bfloat16, 4096))
    _, (reward, ppo, _) = chain(path, read_recipe(path), {"model": model, "ppo.reward": model})
    assert isinstance(ppo.options, PPOOptions)
    assert (ppo.options.max_length - ppo.options.max_new_tokens, ppo.options.max_new_tokens) == (512, 512)
    budgets = []
    for free in (12e9, 23e9, 80e9):
        monkeypatch.setattr(Hardware, "memory", lambda _, free=free: free)
        assert all(memory.estimate(stage.options).total < free for stage in (reward, ppo))
        budgets.append(memory.plan(ppo.options).micro_tokens)
    assert budgets[0] < budgets[1] < budgets[2]


def test_sharding_needs_several_processes(base_model):
    with pytest.raises(UserError, match="torchrun"):
        tiny.trainer("sft", base_model, shard=True)


def test_a_cpu_takes_larger_passes_only_where_they_add_little_to_a_run(monkeypatch):
    monkeypatch.setattr(Hardware, "memory", lambda _: 64 * 2**30)
    given = tiny.online(tiny.write_real_shape(Path("large"), "0.5B", weights=False), precision="bf16", device="cpu")
    whole, adapted = (memory.plan(PPOOptions(**given, lora_rank=rank)).micro_tokens for rank in (None, 16))
    assert (whole, adapted) == (2560, 1024)
