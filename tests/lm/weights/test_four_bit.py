"""Training on, and then using, frozen weights in 4 bits. Stock Transformers, bitsandbytes and peft are the measure."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import align
from align import UserError, lm
from align.lm.weights.four_bit import FourBitLinear
from align.stored.pretrained import Pretrained
from tests import architectures, every_role, tiny
from tests.every_role import ROWS, ours, same, stock_logp

FOUR_BITS = {"load_in_4bit": True, "lora_rank": 2}


def stock_in_4_bits(folder, kind=transformers.AutoModelForCausalLM, dtype=torch.float32, **options):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = kind.from_pretrained(folder, quantization_config=config, dtype=dtype, **options)
    for layer in model.modules():  # its kernel for inference would round everything to bf16
        layer.support_avx512bf16_for_cpu = False
    return model


def quantised(model):
    return {path.replace(".base_layer", "") for path, layer in model.named_modules() if hasattr(layer, "quant_state")}


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3_moe", "lfm2"])
def test_the_adapter_gives_in_stock_peft_what_was_trained_and_so_does_the_run(family):
    start = architectures.write(Path("start"), family)
    policy = every_role.train("dpo", start, Path("run"), **FOUR_BITS, learning_rate=1e-2).policy
    base = stock_in_4_bits(start)
    assert quantised(policy.backbone) == quantised(base) != set()
    assert policy.trunk.shape == tiny.policy(start).trunk.shape
    assert (ours(policy) - stock_logp(base, ROWS)).abs().max() > 0.01
    same(ours(policy), stock_logp(every_role.with_adapter(base, Path("run")), ROWS), "stock peft")
    assert not Path("run/model").exists()
    for name in ("run", "run/adapter"):
        same(ours(tiny.policy(name)), ours(policy), name)


def test_gradients_are_those_of_the_unpacked_weights_and_none_of_those_is_kept():
    torch.manual_seed(0)
    layer = FourBitLinear.of(torch.nn.Linear(64, 96).requires_grad_(False), torch.float32, torch.device("cpu"))
    x, addend = torch.randn(2, 5, 64, requires_grad=True), torch.randn(2, 5, 96, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        found = layer(x, addend)
    assert not kept
    expected = torch.nn.functional.linear(x, layer.weight, layer.bias) + addend
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), (x, addend)) for each in (found, expected)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_chain_trains_four_roles_on_one_trunk_and_can_be_moved(precision, tmp_path, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    start = tiny.write_model(Path("start"), "llama", tiny.CHATML)
    sft = every_role.train("sft", start, Path("sft"), **FOUR_BITS, precision=precision)
    given = {"lora_rank": 2, "precision": precision}  # the runs say that they are in 4 bits
    scorer = every_role.train("reward", "sft", Path("reward"), **given, learning_rate=1e-2).model
    ppo = every_role.train("ppo", "sft", Path("ppo"), **given, reward="reward")
    reward = ppo.reward.sole_scorer.model
    assert ppo.policy.trunk is ppo.reference.trunk is ppo.critic.trunk is reward.trunk
    assert quantised(ppo.policy.backbone)
    same(ours(ppo.reference), ours(sft.policy), "the reference")
    same(ours(reward), ours(scorer), "the shared reward model")

    monkeypatch.chdir(tmp_path)
    Path("here").rename("there")
    dtype = ppo.policy.trunk.dtype
    same(ours(tiny.policy("there/ppo", dtype=dtype)), ours(ppo.policy), "the policy")
    same(ours(tiny.scorer("there/reward", dtype=dtype)), ours(scorer), "the reward model")


def test_a_reward_adapter_on_4_bits_is_not_put_on_plain_weights():
    chat_model = architectures.write(Path("start"), "llama")
    scorer = every_role.train("reward", chat_model, Path("reward"), **FOUR_BITS, learning_rate=1e-2).model
    stock = stock_in_4_bits(chat_model, transformers.AutoModelForSequenceClassification, num_labels=1)
    found = every_role.each_row(every_role.with_adapter(stock, Path("reward")), ROWS, lambda scores, *_: scores)
    same(found, ours(scorer), "stock peft")
    ppo = tiny.trainer("ppo", chat_model, reward="reward", lora_rank=2)
    assert not quantised(ppo.policy.backbone)
    same(ours(ppo.reward.sole_scorer.model), ours(scorer), "the reward model")


def test_every_command_takes_the_run_and_compares_it_with_its_own_base(chat_model, capsys):
    data = str(tiny.write_rows(Path("pairs.jsonl"), tiny.pairs()))
    command = ["sft", "--model", str(chat_model), "--data", data, "--steps", "1", "--learning-rate", "1e-9"]
    command += ["--load-in-4bit", "--lora-rank", "2", "--precision", "fp32"]
    assert align.cli.main(command) == 0
    assert f"{Path('runs/sft/adapter')}\n" in capsys.readouterr().out
    assert "BitsAndBytesConfig" in Path("runs/sft/adapter/README.md").read_text(encoding="utf-8")
    assert align.cli.main(command) == 0
    assert "holds this run, finished" in capsys.readouterr().err
    given = {"max_new_tokens": 5, "precision": "fp32"}
    assert align.evaluate(model="runs/sft", **given)["kl"] == pytest.approx(0, abs=1e-3)
    replies = [
        [row["response"] for row in align.sample(data=data, **given, **which)]
        for which in ({"model": "runs/sft"}, {"model": chat_model, "load_in_4bit": True}, {"model": chat_model})
    ]
    assert replies[0] == replies[1] != replies[2]


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.float16])
def test_a_checkpoint_that_is_stored_in_4_bits_loads_and_trains(stored_dtype, chat_model):
    shutil.copytree(chat_model, "packed", ignore=shutil.ignore_patterns("*.safetensors"))
    stock_in_4_bits(chat_model, dtype=stored_dtype).save_pretrained("packed")
    found, expected = ours(tiny.policy("packed")), ours(tiny.policy(chat_model, in_4bit=True))
    assert (found - expected).abs().max() < (1e-5 if stored_dtype == torch.float32 else 0.1)
    with pytest.raises(UserError, match=r"packed is loaded in 4 bits, which cannot be trained\. Add --lora-rank"):
        tiny.trainer("sft", "packed")
    for command, load in (("sft", tiny.policy), ("reward", tiny.scorer)):
        model = every_role.train(command, "packed", Path(command), lora_rank=2, precision="bf16").optimiser.model
        same(ours(load(command, dtype=torch.bfloat16)), ours(model), command)


def test_a_merged_run_is_quantised_under_its_adapter(chat_model):
    every_role.train("sft", chat_model, Path("run"), lora_rank=2, learning_rate=1e-2)
    expected = stock_logp(every_role.with_adapter(stock_in_4_bits(chat_model), Path("run")), ROWS)
    same(ours(tiny.policy("run", in_4bit=True)), expected, "the run in 4 bits")


def test_what_cannot_work_is_refused_before_anything_is_written(chat_model, monkeypatch):
    given = {"model": chat_model, "data": tiny.pairs(), "load_in_4bit": True}
    with pytest.raises(UserError, match="Add --lora-rank"):
        align.train_sft(**given)
    with pytest.raises(UserError, match="--shard cannot divide"):
        lm.load_policy(Pretrained.find(str(chat_model)), tiny.hardware(in_4bit=True, shard=True))
    peft.get_peft_model(tiny.stock(chat_model), peft.LoraConfig(use_dora=True)).save_pretrained("dora")
    with pytest.raises(UserError, match="dora is an adapter of a kind that cannot run beside 4-bit weights"):
        align.train_sft(**given | {"model": "dora"}, lora_rank=2)
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "bitsandbytes" else find_spec(name))
    with pytest.raises(UserError, match=r'pip install "align-rlhf\[4bit\]"'):
        align.train_sft(**given, lora_rank=2)
    assert not Path("runs").exists()


def test_lora_does_not_let_bitsandbytes_fetch_its_kernel(chat_model):
    """peft imports it wherever it is installed. Its import asks `kernels` for code, on a CPU that is fast at bf16."""
    program = (
        "import sys, kernels, align\n"
        "kernels.get_kernel = lambda *_, **__: sys.exit('it asked for a kernel')\n"
        "rows = [{'prompt': 'a', 'completion': 'b'}]\n"
        "align.train_sft(model=sys.argv[1], data=rows, eval_data='none', steps=1, lora_rank=2)\n"
        "assert 'bitsandbytes' in sys.modules and sys.modules['kernels'] is kernels\n"
    )
    done = subprocess.run([sys.executable, "-c", program, chat_model], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "kernel" not in done.stderr
