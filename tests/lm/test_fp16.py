from pathlib import Path

import pytest
import torch

from align import UserError, lm
from align.lm import loss_scale
from align.system import hardware
from tests import every_role, tiny


def gradient(model, dtype, factor):
    policy = tiny.policy(model, trainable=True, dtype=dtype)
    optimiser = lm.Optimiser(policy, dtype, max_grad_norm=1e9)
    update = lm.update(optimiser, every_role.GROUPS, "logp", lambda outputs, _: -factor * outputs.logp)
    assert (update.outcome, optimiser.rejected) == ("applied", 0)
    return tiny.moments(optimiser), update.grad_norm


def error(model, factor):
    (found, norm), (expected, true_norm) = (gradient(model, dtype, factor) for dtype in (torch.float16, torch.float32))
    return max(float((found - expected).norm() / expected.norm()), abs(norm / true_norm - 1))


def test_small_gradients_survive_and_large_ones_lose_no_step(chat_model, monkeypatch):
    assert error(chat_model, 1e-6) < 0.01
    assert error(chat_model, 1e3) < 0.01
    monkeypatch.setattr("align.lm.optimiser.LossScale", lambda: loss_scale.LossScale(1.0))
    assert error(chat_model, 1e-6) > 0.1


def test_the_scale_grows_back_and_is_resumed(chat_model, monkeypatch):
    monkeypatch.setattr(loss_scale, "STEPS_BEFORE_DOUBLING", 2)
    first, second = (tiny.trainer("reward", chat_model, precision="fp16") for _ in range(2))
    for _ in range(3):
        first.step()
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["model"]["loss_scale"] == {"value": 2 * loss_scale.FIRST, "good_steps": 1}


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
@pytest.mark.parametrize("frozen", [{}, {"lora_rank": 2}, {"lora_rank": 2, "load_in_4bit": True}])
def test_a_step_is_that_of_fp32(command, frozen, chat_model):
    """The trainers that sample would draw other replies. The token game holds them to account."""
    trainers = [tiny.trainer(command, chat_model, precision=precision, **frozen) for precision in ("fp16", "fp32")]
    assert [trainer.step()["rejected"] for trainer in trainers] == [0, 0]
    found, expected = (tiny.moments(trainer.optimiser) for trainer in trainers)
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("trainable", [False, True])
def test_a_model_that_overflows_takes_fp32_or_is_refused(trainable, capsys):
    start = tiny.write_model(Path("start"))
    stock = tiny.stock(start)
    with torch.no_grad():
        stock.model.layers[0].mlp.down_proj.weight *= 5e4
    stock.save_pretrained(start)
    assert tiny.policy(start, trainable, dtype=torch.float16, auto_precision=True).trunk.hardware.precision == "fp32"
    assert "its activations are too large for fp16" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"too large for fp16\. Take --precision"):
        tiny.policy(start, trainable, dtype=torch.float16)


@pytest.mark.parametrize(("capability", "dtype"), [((6, 0), "float32"), ((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_auto_takes_what_a_gpu_is_fast_at(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert hardware._fastest_dtype(torch.device("cuda")) == getattr(torch, dtype)
