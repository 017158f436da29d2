"""The KL budgets, the floor for the best step and the bound on an update act when they should, and only then."""

import random
from pathlib import Path

import pytest
import torch

import align
from align import lm, rl
from align.checks.learning import finish
from align.options import GRPOOptions
from tests import tiny


def test_long_replies_do_not_stop_a_run_that_moves_little_on_each_token(tmp_path):
    model = tiny.write_model(tmp_path / "start", "gpt2", n_positions=600, eos_token_id=None)
    trainer = tiny.trainer("grpo", model, max_new_tokens=512, batch_size=4)
    dice = torch.Generator().manual_seed(0)
    trainer.load_weights({n: w + 0.07 * torch.randn(w.shape, generator=dice) for n, w in trainer.weights().items()})
    metrics = trainer.step()
    assert 100 < metrics["kl"] < metrics["length"]
    assert "stopped" not in metrics


def test_a_one_token_answer_may_become_certain(base_model):
    sizes = {"max_new_tokens": 1, "batch_size": 128, "steps": 25, "learning_rate": 0.02}
    trainer = tiny.trainer("ppo", base_model, reward=lambda response: float(response == "Q"), **sizes)
    metrics = [trainer.step() for _ in range(25)]
    assert metrics[-1]["kl"] > trainer.options.token_kl_budget
    assert not any("stopped" in step for step in metrics)


def test_a_run_that_blows_up_stops_by_default_and_goes_on_as_an_unbroken_one_without_the_budget(base_model):
    given = {"beta": 0, "learning_rate": 0.3, "max_new_tokens": 24, "steps": 8, "seed": 1}
    stopped = tiny.trainer("ppo", base_model, **given)
    while stopped.done < stopped.steps:
        metrics = stopped.step()
    assert stopped.done < 8
    assert "--token-kl-budget 4 (to go on" in metrics["stopped"]

    resumed = tiny.trainer("ppo", base_model, token_kl_budget=None, **given)
    resumed.load_state_dict(stopped.state_dict())
    unbroken = tiny.trainer("ppo", base_model, token_kl_budget=None, **given)
    torch.testing.assert_close(finish(resumed).weights(), finish(unbroken).weights(), atol=0, rtol=0)


def small_dataset(model, seed, **changes):
    """Each prompt has a level of reward of its own, and the held-out ones are harder."""
    dice = random.Random(seed)
    training = [{"prompt": f"film {seed} {n} is", "level": dice.gauss(0, 3)} for n in range(12)]
    held_out = [{"prompt": f"story {seed} {n} is", "level": dice.gauss(-15, 3)} for n in range(6)]
    given = {"data": training, "eval_data": held_out, "reward": lambda response, level: tiny.letters(response) + level}
    return tiny.online(model, seed=seed, steps=2, **given) | changes


def test_no_small_dataset_reverts_a_healthy_run(base_model):
    floors = 0
    for seed in range(12):
        summary = align.train_grpo(**small_dataset(base_model, seed, out=f"run-{seed}"))
        assert summary["best_step"] == 2
        floors += "eval_net_reward" in tiny.read_rows(Path(f"run-{seed}/metrics.jsonl"))[-1]
    assert floors >= 8


def test_the_floor_is_a_standard_deviation_under_the_starts_own_held_out_score(base_model):
    held_out = [{"prompt": f"story {n} is", "level": -15} for n in range(60)]
    trainer = tiny.trainer("grpo", **small_dataset(base_model, 0, eval_data=held_out))
    assert trainer.floor == pytest.approx(trainer.validate()["score"] - 1, abs=1e-4)


def test_a_noisy_reward_on_few_replies_does_not_put_a_step_under_the_floor(base_model):
    dice = random.Random(0)
    trainer = tiny.trainer("grpo", base_model, reward=lambda: dice.gauss(0, 1), eval_fraction=0.5, eval_size=4)
    scores = [trainer.validate()["score"] for _ in range(100)]
    assert min(scores) < sum(scores) / 100 - 1
    assert min(scores) > trainer.floor


def step_and_true_movement(trainer):
    """A step's metrics, and how far it moved the policy on all of its rollout."""
    groups = trainer.collector.collect(trainer.done).replies.groups
    before = lm.infer(trainer.policy, groups, "logp")
    metrics = trainer.step()
    after = lm.infer(trainer.policy, groups, "logp")
    return metrics, float(rl.masked_mean(rl.kl_estimate(before.logp, after.logp, "k3"), before.mask))


@pytest.mark.parametrize("command", ["ppo", "grpo", "rloo"])
def test_update_kl_is_how_far_the_policy_moved(base_model, command):
    metrics, moved = step_and_true_movement(tiny.trainer(command, base_model, max_new_tokens=16, learning_rate=3e-4))
    assert moved > 1e-3
    assert metrics["update_kl"] == pytest.approx(moved, rel=0.35)
    assert metrics["update_share"] == 1


@pytest.mark.parametrize("command", ["grpo", "rloo"])
@pytest.mark.parametrize("changes", [{}, {"precision": "bf16"}, {"lora_rank": 2}])
def test_a_rollouts_only_update_is_held_to_the_bound(base_model, command, changes):
    given = {"learning_rate": 0.2} | changes
    _, unbounded = step_and_true_movement(tiny.trainer(command, base_model, max_update_kl=None, **given))
    metrics, moved = step_and_true_movement(tiny.trainer(command, base_model, **given))
    assert 0.1 < metrics["update_kl"] <= 0.5
    assert moved < 0.7 < unbounded


@pytest.mark.parametrize(
    ("given", "bound"),
    [({}, 0.5), ({"epochs": "2"}, 0.05), ({"minibatches": 2}, 0.05), ({"max_update_kl": 0.05}, 0.05)],
)
def test_only_a_lone_update_gets_the_wider_default_bound(given, bound):
    assert GRPOOptions(**tiny.online("model", **given)).max_update_kl == bound


def test_an_update_that_is_scaled_back_is_the_one_that_a_lower_rate_would_make(base_model):
    bounded, lowered = (tiny.trainer("grpo", base_model, learning_rate=0.05, max_update_kl=0.05) for _ in range(2))
    bounded.step()
    lowered.load_state_dict(bounded.state_dict())  # so that Adam has a history
    share = bounded.step()["update_share"]
    assert share < 0.5
    lowered.optimiser.set_rate = lambda rate, set_rate=lowered.optimiser.set_rate: set_rate(rate * share)
    assert lowered.step()["update_share"] == 1
    torch.testing.assert_close(bounded.weights(), lowered.weights(), atol=1e-6, rtol=0)
