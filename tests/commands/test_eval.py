import json
import math
from pathlib import Path

import pytest
import torch

import align
from align import data
from align.evaluation import judge_reward_model
from align.records import Example, Group, Preference, Reply
from align.rollouts.text_metrics import diversity, length_controlled, repetition
from tests import tiny


def test_a_reward_models_worked_figures():
    """A reply's score is its first id, and of five pairs the model has one wrong and one tied."""
    sides = [([2, 0, 0], [0]), ([2, 0], [0]), ([2], [0, 0]), ([0], [2, 0]), ([1], [1, 1])]
    comparisons = [
        data.Comparison(
            Group([n], tuple(map(Reply, pair))),
            (Preference(0, 1, 0.5 if n == 4 else 1.0),),
            Example(f"p{n}", ("won", "lost")),
        )
        for n, pair in enumerate(sides)
    ]
    found = judge_reward_model(
        lambda groups: torch.tensor([float(r.ids[0]) for g in groups for r in g.replies]), comparisons
    )
    assert (found["pairs"], found["accuracy"], found["longer_reply_accuracy"]) == (5, 0.75, 0.5)
    assert (found["shorter_wins_pairs"], found["shorter_wins_accuracy"]) == (2, 0.5)
    assert found["calibration_error"] == pytest.approx(1 / (1 + math.exp(-2)) - 0.75)
    assert found["accuracy_interval"][0] < 0.5 < 0.9 < found["accuracy_interval"][1]
    assert found["samples"] == [{"mistake": 2.0, "prompt": "p3", "chosen": "won", "rejected": "lost"}]


def test_repetition_and_diversity():
    assert repetition(["a b c a b c", "one"]) == 0.125
    assert diversity(["a b c", "A b d"]) == 0.75


def test_length_control_takes_out_only_what_length_explains():
    random = torch.Generator().manual_seed(0)
    longer_by = torch.randn(4000, generator=random, dtype=torch.float64) * 10 + 8
    by_length, by_merit = (longer_by > 0).double(), (torch.rand(4000, generator=random) < 0.8).double()
    assert by_length.mean() > 0.75
    assert length_controlled(by_length, longer_by) == pytest.approx(0.5, abs=0.05)
    assert length_controlled(by_merit, longer_by) == pytest.approx(0.8, abs=0.02)


def test_length_control_does_not_guess_beyond_its_data():
    assert length_controlled(torch.ones(64).double(), torch.arange(1, 65).double()) is None


def test_eval_repeats_a_runs_figures_and_never_uses_its_training_rows(base_model):
    pairs = tiny.write_rows(Path("pairs.jsonl"), tiny.pairs())
    shared = {
        "model": base_model,
        "data": pairs,
        "steps": 3,
        "learning_rate": 1e-3,
        "eval_fraction": 0.4,
        "precision": "fp32",
    }
    reward = align.train_reward(out="reward", **shared)["eval"]
    for given in ({}, {"data": pairs}):
        found = align.evaluate(model="reward", precision="fp32", **given)
        assert [found[name] for name in ("pairs", "accuracy", "loss")] == pytest.approx(
            [reward[name] for name in ("pairs", "accuracy", "loss")], abs=1e-5
        )
    assert align.evaluate(model="reward", data=tiny.pairs(70))["pairs"] == 70

    policy = align.train_ppo(out="ppo", reward="reward", max_new_tokens=4, **shared)["eval"]
    found = align.evaluate(model="ppo", eval_size=64, precision="fp32", to="figures.json")
    assert json.loads(Path("figures.json").read_text()) == found
    for name, value in policy.items():
        assert found[name] == pytest.approx(value, abs=1e-4), name
    assert align.evaluate(model="ppo", reward=lambda: 1.0)["win_rate"] == 0.5
    align.train_reward(out="reward", restart=True, seed=1, **shared)
    with pytest.raises(align.UserError, match="has changed since the run"):
        align.evaluate(model="ppo")


def test_a_model_against_itself_ties_everywhere(base_model):
    found = align.evaluate(
        model=base_model,
        reference=base_model,
        data=tiny.pairs(5),
        reward=lambda response: len(response),
        max_new_tokens=4,
        precision="fp32",
    )
    assert (found["win_rate"], found["length_controlled_win_rate"], found["replies"]) == (0.5, 0.5, 20)
    assert abs(found["kl"]) < 1e-4
