import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import align
from align import UserError
from align.cli import main
from align.lm.sampling import sampler
from align.options import PPOOptions
from align.options.chains import chain, find_recipe
from align.options.recipes import read_recipe
from align.system import limits
from align.system.hardware import Hardware
from align.trainers import memory
from align.trainers.memory import Planner
from tests import every_role, tiny

GIB = 2**30


@pytest.fixture(autouse=True)
def on_a_large_machine(monkeypatch):
    monkeypatch.setattr(memory, "free_disk", lambda _: 1e13)
    monkeypatch.setattr(memory, "host_memory", lambda: 1e12)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("rank", "in_4bit"), [(None, False), (4, False), (4, True)])
def test_what_it_counts_of_weights_and_optimisers_is_what_a_trainer_holds(chat_model, precision, rank, in_4bit):
    ppo = tiny.trainer("ppo", chat_model, precision=precision, lora_rank=rank, load_in_4bit=in_4bit)
    tensors = [weight for role in (ppo.policy, ppo.reference, ppo.critic) for weight in role.parameters()]
    tensors += [x for m in ppo.policy.modules() if hasattr(m, "packed") for x in (m.packed, m.quant_state.absmax)]
    for optimiser in (ppo.optimiser, ppo.critic_optimiser):
        tensors += [
            x
            for master in optimiser.masters.values()
            for x in (master, master.grad, *optimiser._adam.state[master].values())
        ]
    held = sum({x.data_ptr(): x.nbytes for x in tensors}.values())
    assert sum(list(ppo.planner.best_fit().parts.values())[:3]) == pytest.approx(held, rel=0.05)


def test_a_run_that_cannot_fit_is_refused_from_its_config_with_what_would(monkeypatch):
    monkeypatch.setattr(Hardware, "memory", lambda _: 24 * 2**30)
    model = tiny.write_real_shape(Path("large"), "1.5B", weights=False)
    with pytest.raises(UserError, match="does not fit") as caught:
        align.train_ppo(**tiny.online(model, precision="bf16"))
    advice = str(caught.value).partition("These would fit:")[2]
    assert "--lora-rank 16:" in advice
    assert "--shard, on 4 processes" in advice
    assert "--lora-rank 16 --load-in-4bit:" in advice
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
        assert all(Planner(stage.options).best_fit().total < free for stage in (reward, ppo))
        budgets.append(Planner(ppo.options).plan().micro_tokens)
    assert budgets[0] < budgets[1] < budgets[2]


def test_sharding_needs_several_processes(base_model):
    with pytest.raises(UserError, match="torchrun"):
        tiny.trainer("sft", base_model, shard=True)


def test_a_cpu_takes_larger_passes_only_where_they_add_little_to_a_run(monkeypatch):
    monkeypatch.setattr(Hardware, "memory", lambda _: 64 * 2**30)
    options = tiny.online(tiny.write_real_shape(Path("large"), "0.5B", weights=False), precision="bf16", device="cpu")
    whole, adapted = (Planner(PPOOptions(**options, lora_rank=rank)).plan().micro_tokens for rank in (None, 16))
    assert (whole, adapted) == (2560, 1024)


def test_the_command_that_a_refusal_names_fits(monkeypatch, capsys):
    monkeypatch.setattr(Hardware, "memory", lambda _: 64 * GIB)
    tiny.write_real_shape(Path("large model"), "8B", weights=False)
    command = ["grpo", "--model", "large model", "--data", "a.jsonl", "b.jsonl", "--max-memory", "10"]
    command += ["--reward", "builtin:length", "--settings", "target_length=9", "--precision", "bf16", "--no-shuffle"]
    assert main(command) == 2
    _, *advised = shlex.split(capsys.readouterr().err.partition("For instance:")[2])
    assert {"large model", "b.jsonl", "--no-shuffle", "--load-in-4bit"} <= set(advised)
    assert main([*advised, "--dry-run"]) == 0
    assert 7 < float(capsys.readouterr().out.partition("in all")[2].split()[0]) < 10


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    model = tiny.write_real_shape(tmp_path_factory.mktemp("large"), "1.5B", weights=False)
    return Planner(PPOOptions(**tiny.online(model, precision="bf16", lora_rank=16, max_new_tokens=512, batch_size=64)))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(5.5, 30), st.floats(0, 5))
def test_less_memory_never_gives_a_larger_run_and_the_run_keeps_to_it(planner, limit, more):
    small, large = (planner.best_fit(limit=size * GIB) for size in (limit, limit + more))
    assert small.total <= limit * GIB
    assert large.hardware.gradient_checkpointing <= small.hardware.gradient_checkpointing
    if large.hardware.gradient_checkpointing == small.hardware.gradient_checkpointing:
        assert small.hardware.micro_tokens <= large.hardware.micro_tokens


def test_what_is_given_up_to_fit_is_said_and_leaves_the_result_unchanged(chat_model, monkeypatch, capsys):
    options = {"max_new_tokens": 40, "batch_size": 48, "lora_rank": 2}
    roomy = tiny.trainer("ppo", chat_model, **options)
    assert "To fit" not in capsys.readouterr().err
    monkeypatch.setattr(memory, "HEADROOM", 1.0)
    limit = roomy.planner.best_fit(limit=1).total + 1000
    tight = tiny.trainer("ppo", chat_model, **options, max_memory=limit / GIB)
    said = capsys.readouterr().err
    for words in ("passes of", "gradient checkpointing", "sampling in waves of"):
        assert words in said

    waves, sample_wave = [], sampler._sample_with_cache
    monkeypatch.setattr(sampler, "_sample_with_cache", lambda *given: waves.append(given[2]) or sample_wave(*given))
    found = tight.step()
    assert len(waves) > 1
    expected = roomy.step()
    assert [row["response"] for row in found.pop("samples")] == [row["response"] for row in expected.pop("samples")]
    assert found == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(tiny.moments(tight.optimiser), tiny.moments(roomy.optimiser), atol=1e-6, rtol=1e-4)


def test_short_data_is_not_held_to_the_longest_that_is_allowed(planner):
    planner.estimator.longest = None
    assert planner.best_fit(limit=6 * GIB).hardware.gradient_checkpointing
    planner.estimator.longest = 4
    assert not planner.best_fit(limit=6 * GIB).hardware.gradient_checkpointing
    planner.estimator.longest = None


@pytest.mark.parametrize("command", ["sft", "ppo"])
def test_the_disk_is_counted_before_the_first_step(command, chat_model, monkeypatch):
    trainer = every_role.train(command, chat_model, Path("run"))
    needed = trainer.planner.best_fit().disk
    checkpoint, model = (
        Path("run", name).stat().st_size for name in ("checkpoints/last.pt", "model/model.safetensors")
    )
    assert needed == pytest.approx(2 * checkpoint + model, rel=0.15)
    monkeypatch.setattr(memory, "free_disk", lambda _: needed - 1)
    with pytest.raises(UserError, match=r"(?s)The disk: up to.*--lora-rank 4"):
        every_role.train(command, chat_model, Path("other"))
    assert not Path("other").exists()


def test_a_gpus_host_is_counted_too(monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda _: Hardware(torch.device("cuda"), torch.bfloat16, 4096))
    monkeypatch.setattr(Hardware, "memory", lambda _: 80 * GIB)
    options = PPOOptions(**tiny.online(tiny.write_real_shape(Path("large"), "8B", weights=False), lora_rank=16))
    assert Planner(options).check().host < 5 * GIB  # the model in fp32 is 30
    monkeypatch.setattr(memory, "host_memory", lambda: 3 * GIB)
    with pytest.raises(UserError, match=r"The host's memory: 4\.3 GiB of 3\.0"):
        Planner(options).check()


@pytest.mark.parametrize(
    ("own_group", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/job/step", {"memory.max": "5000", "job/memory.max": "1000\n", "job/step/memory.max": "max\n"}),
        ("5:cpu:/other\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1000", "other/memory.max": "1"}),
    ],
)
def test_a_containers_limit_is_honoured(own_group, files, monkeypatch):
    for name, text in (files | {"own": own_group}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(limits, "GROUPS", Path())
    monkeypatch.setattr(limits, "OWN_GROUPS", Path("own"))
    assert tiny.hardware().memory() == 1000
