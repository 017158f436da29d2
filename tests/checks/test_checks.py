"""The checks pass on what is right, and each kind of slip fails the property that should catch it."""

from pathlib import Path

import pytest
import torch

import align
from align import UserError, checks, rl
from align.cli import main

ALGEBRA = ["gradient", "clipping", "masking", "micro-batches"]


def test_our_own_loss_has_every_property(capsys):
    assert main(["check"]) == 0
    assert "8 of 8 properties hold" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        lambda kl, mask: 2 * kl,
        lambda kl, mask: 0 * kl,
        lambda kl, mask: -kl,
        lambda kl, mask: kl.roll(1, 1),
        lambda kl, mask: kl * (mask.cumsum(1) < mask.sum(1, keepdim=True)),
    ],
    ids=["doubled beta", "no KL", "flipped sign", "shifted", "none on the last token"],
)
def test_a_wrong_kl_term_misses_the_token_games_optimum(monkeypatch, change):
    shaped = rl.kl_shaped_rewards
    monkeypatch.setattr(
        rl, "kl_shaped_rewards", lambda scores, kl, mask, beta: shaped(scores, change(kl, mask), mask, beta)
    )
    with pytest.raises(AssertionError, match="from the optimum"):
        checks.token_game()


def flipped(log_ratio, advantages):
    return -rl.clipped_surrogate(log_ratio, advantages)


def shifted_mask(log_ratio, advantages, mask):
    return rl.clipped_surrogate(log_ratio, advantages) * torch.nn.functional.pad(mask[:, 1:], (0, 1))


def max_for_min(log_ratio, advantages):
    return -torch.maximum(log_ratio.exp() * advantages, log_ratio.exp().clamp(0.8, 1.2) * advantages)


def unclipped(log_ratio, advantages):
    return -log_ratio.exp() * advantages


def whitens_its_micro_batch(log_ratio, advantages, mask):
    return rl.clipped_surrogate(log_ratio, advantages / advantages[mask].square().mean().sqrt())


def averages_padding(log_ratio, advantages):
    return rl.clipped_surrogate(log_ratio - log_ratio.detach() + log_ratio.detach().mean(1, keepdim=True), advantages)


def averages_its_kl(log_ratio, advantages, logp, ref_logp):
    return rl.clipped_surrogate(log_ratio, advantages) + 0.1 * (logp - ref_logp).square().mean()


def whitens_padding(rewards, terminated):
    return rl.whiten(rl.discounted_returns(rewards, terminated, 1.0))


def gspo_token(log_ratio, advantages, mask, clip):
    whole = (log_ratio * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    return rl.clipped_surrogate(whole.detach() + log_ratio - log_ratio.detach(), advantages, clip)


def returns(rewards, terminated, mask):
    return rl.whiten(rl.discounted_returns(rewards, terminated, 1.0), mask)


@pytest.mark.parametrize(
    ("functions", "failures"),
    [
        ({"loss": flipped}, {"gradient", "clipping"}),
        ({"loss": shifted_mask}, {"gradient", "masking"}),
        ({"loss": max_for_min}, {"clipping"}),
        ({"loss": unclipped}, {"clipping"}),
        ({"loss": whitens_its_micro_batch}, {"micro-batches"}),
        ({"loss": averages_padding}, {"masking"}),
        ({"loss": averages_its_kl}, {"masking", "micro-batches"}),
        ({"advantage": whitens_padding}, {"masking"}),
        ({"advantage": lambda rewards: rewards}, {"gradient"}),
        ({"loss": gspo_token, "advantage": returns}, set()),
    ],
)
def test_each_slip_fails_its_own_property(functions, failures):
    report = align.check(only=ALGEBRA, **functions)
    assert {name for name, outcome in report.outcomes.items() if outcome == "FAIL"} == failures
    assert bool(report) == (not failures)


@pytest.mark.parametrize("learning", [checks.bandit, checks.gridworld])
def test_a_flipped_sign_does_not_learn(learning):
    with pytest.raises(AssertionError):
        learning(loss=flipped)


def test_a_failure_exits_1_unless_it_is_waived(capsys):
    Path("mine.py").write_text("def loss(log_ratio, advantages):\n    return -log_ratio.exp() * advantages\n")
    line = ["check", "--loss", "mine.py:loss", "--only", "gradient,clipping"]
    assert main(line) == 1
    assert "FAIL   clipping" in capsys.readouterr().out
    assert main([*line, "--waive", "clipping"]) == 0


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda log_ratio: log_ratio.mean(), "one value a token"),
        (lambda advantages: advantages, "no gradient"),
        (lambda log_ratio: log_ratio.exp().clamp_(0.8, 1.2), "inplace"),
        (lambda ratio: ratio, "Did you mean log_ratio"),
    ],
)
def test_a_function_of_the_wrong_form_is_a_mistake_and_not_a_failure(loss, message):
    with pytest.raises(UserError, match=message):
        align.check(loss=loss)
