"""The scores' scale and the cut-off penalty, above all under rewards that few replies earn."""

import json
import math
import random
from statistics import fmean, pstdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import align
from align.checks.learning import finish
from align.rollouts.calibration import FIRST_REPLIES, MOST_REPLIES, Calibration, are_enough
from align.rollouts.collector import Collector
from align.rollouts.sampling import draw_replies
from tests import tiny

COMMANDS = ["ppo", "grpo", "rloo"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A chat model that ends about half of its replies within 16 tokens."""
    folder = tiny.write_model(tmp_path_factory.mktemp("ending"), "llama", tiny.CHATML)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(150, 162))}))
    return folder


def rare(response):
    """About 1 reply in 25 earns it."""
    return float("Q" in response)


def calibrated(draw):
    rewards = [draw() for _ in range(FIRST_REPLIES)]
    while len(rewards) < MOST_REPLIES and not are_enough(rewards):
        rewards += [draw() for _ in rewards]
    return Calibration.of(rewards), len(rewards)


def test_ten_seeds_get_the_same_effective_beta_under_a_sparse_reward(model):
    trainers = (tiny.trainer("grpo", model, reward=rare, max_new_tokens=16, seed=seed) for seed in range(10))
    scales = [trainer.collector.scale for trainer in trainers]
    assert 0.19 < min(scales) <= max(scales) < 1.5 * min(scales)


@pytest.mark.parametrize("chance", [0.002, 0.01, 0.04, 0.1, 0.5, 0.96])
def test_the_seed_does_not_set_the_scale_however_rare_the_prize(chance):
    dice = random.Random(0)
    found = [calibrated(lambda: 100.0 * (dice.random() < chance))[0] for _ in range(10)]
    scales = [calibration.scale for calibration in found if calibration.has_scale]
    assert 20 <= min(scales) <= max(scales) < 1.5 * min(scales)


def test_a_dense_part_does_not_hide_a_sparse_one(model):
    given = {"reward": [rare, tiny.letters], "reward_weights": [1, 0.001], "max_new_tokens": 16}
    scales = [tiny.trainer("grpo", model, seed=seed, **given).collector.scale for seed in range(5)]
    assert 0.14 < min(scales) <= max(scales) < 1.5 * min(scales)


def test_replies_that_no_reward_applies_to_do_not_narrow_the_spread(model):
    dice = random.Random(0)

    def for_one_reply_in_four(completions):
        return [dice.gauss(0, 1) if dice.random() < 0.25 else None for _ in completions]

    scales = [tiny.trainer("grpo", model, reward=for_one_reply_in_four).collector.scale for _ in range(5)]
    assert 0.75 < fmean(scales) < 1.25


def test_a_dense_reward_is_scaled_by_its_spread_on_the_first_replies():
    dice = random.Random(0)
    counts = [calibrated(lambda: dice.gauss(3, 2))[1] for _ in range(100)]
    assert counts.count(FIRST_REPLIES) > 97
    rewards = [dice.gauss(3, 2) for _ in range(FIRST_REPLIES)]
    assert Calibration.of(rewards) == Calibration(fmean(rewards), pstdev(rewards), min(rewards))


@given(rewards=st.lists(st.integers(-3, 3), min_size=2, max_size=40), reward=st.integers(-5, 5))
def test_running_out_never_pays_and_never_costs_more_than_the_penalty(rewards, reward):
    calibration = Calibration.of(rewards)
    ended, cut_off = calibration.score(reward), calibration.score(reward, penalty=1.0)
    assert ended - 1 <= cut_off <= ended
    assert cut_off <= calibration.score(reward + 1, penalty=1.0)
    if calibration.has_scale and reward > calibration.lowest:
        assert cut_off < ended


@pytest.mark.parametrize("rewards", [[0] * 96 + [1] * 4, [-1] * 2 + [0] * 94 + [1] * 4, [0] * 10 + [1] * 90])
def test_the_penalty_falls_on_successes_and_not_on_failures(rewards):
    calibration = Calibration.of(rewards)
    assert calibration.score(0, penalty=1.0) == calibration.score(0)
    assert calibration.score(1, penalty=1.0) == pytest.approx(calibration.score(1) - 1)


def test_a_sparse_reward_is_learned_as_well_with_the_default_penalty_as_with_none(model):
    def success(**changes):
        sizes = {"max_new_tokens": 16, "group_size": 4, "steps": 40, "learning_rate": 3e-3}
        trainer = finish(tiny.trainer("grpo", model, reward=rare, **sizes, **changes))
        replies = draw_replies(trainer.policy, trainer.renderer, trainer.collector.prompts, (8, 16), (0, "test", 0))
        return fmean(rare(response.reply) for response in replies.responses)

    with_penalty = fmean(success(seed=seed) for seed in range(2))
    without = fmean(success(seed=seed, cut_off_penalty=0) for seed in range(2))
    assert with_penalty > max(0.9 * without, 0.6)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("constant", [0.0, 0.7])
def test_a_constant_reward_moves_nothing(model, command, constant):
    trainer = tiny.trainer(command, model, reward=lambda: constant, max_new_tokens=16, steps=2)
    before = {name: weight.clone() for name, weight in trainer.weights().items()}
    assert 0 < trainer.step()["cut_off"] < 1
    assert trainer.step()["updates"] == 0
    torch.testing.assert_close(trainer.weights(), before, atol=0, rtol=0)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_first_prize_sets_the_scale_if_calibration_saw_none(model, command):
    prizes = []
    trainer = tiny.trainer(command, model, reward=lambda: prizes.pop() if prizes else 0.0)
    assert trainer.step()["updates"] == 0
    trainer.load_state_dict(trainer.state_dict())
    prizes.append(50.0)
    assert trainer.step()["updates"] > 0
    assert trainer.collector.scale == pytest.approx(10)


def test_a_resumed_run_does_not_calibrate_again(model, monkeypatch):
    align.train_ppo(**tiny.online(model, steps=1))
    monkeypatch.delattr(Collector, "calibrate")
    assert align.train_ppo(**tiny.online(model, steps=2))["steps"] == 2


def test_your_own_loop_calibrates_whatever_is_in_the_run_folder(model):
    fresh = tiny.trainer("ppo", model).step()
    align.train_ppo(**tiny.online(model, steps=1))
    assert tiny.trainer("ppo", model).step() == fresh


def test_a_checkpoint_with_only_a_centre_and_a_scale_keeps_its_whole_penalty(model):
    trainer = tiny.trainer("grpo", model)
    trainer.load_state_dict(trainer.state_dict() | {"calibration": (2.0, 4.0)})
    assert trainer.collector.calibration == Calibration(2.0, 4.0, -math.inf)
    assert trainer.collector.score(-6.0, cut_off=True) == -3
