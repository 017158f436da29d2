"""Each finding, on a real run that earns it where a tiny model can, and otherwise on curves made for it."""

import random
from pathlib import Path

import pytest

import align
from align.report import Run, verdict
from align.runs import loop
from tests import tiny

PROMPTS = [{"prompt": f"film {n} is"} for n in range(80)]


def capitals(response):
    return float(any(character.isupper() for character in response[:2]))


def codes(summary):
    return {finding["code"] for finding in summary["verdict"]}


def ppo(model, **changes):
    sizes = {"max_new_tokens": 4, "steps": 16, "batch_size": 32, "eval_fraction": 0.4, "learning_rate": 2e-3}
    return align.train_ppo(**tiny.online(model, data=PROMPTS, reward=capitals, beta=0.2, **sizes) | changes)


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_run_gets_no_alarm(base_model, seed):
    assert codes(ppo(base_model, seed=seed)) == {"learning"}


@pytest.mark.parametrize(
    ("changes", "code", "setting"),
    [
        ({"reward": lambda: 1.0, "steps": 3}, "not learning", "--reward"),
        ({"learning_rate": 1e-8}, "not learning", "--learning-rate"),
        ({"reward": lambda response: len(response), "steps": 3}, "length", "--reward"),
        ({"beta": 0, "learning_rate": 0.05, "max_new_tokens": 12}, "kl", "--beta"),
        ({"beta": 0, "learning_rate": 0.05, "max_new_tokens": 1}, "entropy", "--entropy-coef"),
        ({"judge": lambda response: -capitals(response)}, "judge", "--beta"),
    ],
)
def test_a_broken_run_is_named_with_the_setting_to_change(base_model, changes, code, setting):
    findings = {finding["code"]: finding["text"] for finding in ppo(base_model, **changes)["verdict"]}
    assert setting in findings[code]
    assert "learning" not in findings


def test_a_chat_run_with_too_few_new_tokens_is_told_so_while_it_runs(chat_model, monkeypatch, capsys):
    monkeypatch.setattr(loop, "REVIEW_SECONDS", 0)
    monkeypatch.setattr(loop, "REVIEW_COST", 0)
    assert "cut off" in codes(ppo(chat_model, steps=4))
    assert capsys.readouterr().err.count("of replies are cut off at 4 tokens. Raise --max-new-tokens.") == 1


def codes_of_curves(**changes):
    """Of a healthy PPO run of 40 steps, but for these."""
    steps, dice = list(range(1, 41)), random.Random(0)
    curves = {
        name: [value] * 40 for name, value in {"kl": 3.0, "length": 20, "entropy": 3.0, "reward_spread": 1.0}.items()
    }
    curves |= {"step": steps, "reward": [step + dice.random() for step in steps]} | changes
    options = {"command": "ppo", "batch_size": 16, "group_size": 1}
    summary = {"options": options, "eval": {}, "data": {"chat": False}, "status": "running", "planned_steps": 100}
    run = Run(Path(), summary, {name: (steps, values) for name, values in curves.items()})
    return {finding["code"] for finding in verdict(run)}


@pytest.mark.parametrize(("explained", "expected"), [(0.0, {"critic"}), (0.3, {"learning"})])
def test_a_critic_that_explains_nothing(explained, expected):
    assert codes_of_curves(explained_variance=[explained] * 40) == expected


@pytest.mark.parametrize(
    ("kl", "length", "expected"),
    [(113, 512, "learning"), (900, 4096, "learning"), (7, 1, "learning"), (40, 20, "kl"), (1024, 512, "kl")],
)
def test_the_kl_runs_away_by_the_token_and_not_by_the_reply(kl, length, expected):
    assert codes_of_curves(kl=[kl] * 40, length=[length] * 40) == {expected}


def test_settling_on_the_right_answer_is_no_collapse():
    passed, entropy = [step / 44 for step in range(40)], [1.4 * 0.9**step for step in range(40)]
    checked = {"reward": passed, "reward_spread": [(p * (1 - p)) ** 0.5 for p in passed]}
    assert codes_of_curves(entropy=entropy, **checked) == {"learning"}
    assert codes_of_curves(entropy=entropy, length=[2] * 40, **checked) == {"entropy"}
    assert codes_of_curves(entropy=entropy) == {"entropy"}


def test_reward_models_and_agents_get_verdicts_too(base_model):
    dice, options = random.Random(0), {"model": base_model, "learning_rate": 5e-3, "eval_fraction": 0.4, "steps": 15}
    noise = [
        row | dict(zip(("chosen", "rejected"), dice.sample(["a", "b"], 2), strict=True)) for row in tiny.pairs(100)
    ]
    assert codes(align.train_reward(data=tiny.pairs(100), out="a", **options)) == {"learning"}
    assert codes(align.train_reward(data=noise, out="b", **options)) == {"not learning"}
    assert codes(align.train_agent("ppo", env="GridWorld", steps=5000, out="c")) == {"learning"}
    assert codes(align.train_agent("ppo", env="CartPole-v1", steps=5000, learning_rate=1e-9, out="d")) == {
        "not learning"
    }
