"""The trainers on the token game, where the best policy and the true gradient are known."""

import math
from itertools import combinations

import pytest
import torch

from align.checks.game import BETA, PROMPT, WORDS, TokenGame
from align.checks.learning import finish
from align.options import DPOOptions, GRPOOptions, PPOOptions, RLOOOptions
from align.trainers import DPOTrainer, GRPOTrainer, PPOTrainer, RLOOTrainer
from tests import tiny


def test_rloo_reaches_the_optimum(tmp_path):
    game = TokenGame(tmp_path)
    trainer = RLOOTrainer(RLOOOptions(**game.options() | {"steps": 200, "group_size": 512}))
    assert game.distance(trainer) > 0.3
    assert game.distance(finish(trainer)) < 0.02


def test_ppo_reaches_the_optimum_in_fp16(tmp_path):
    game = TokenGame(tmp_path)
    trainer = PPOTrainer(PPOOptions(**game.options() | {"precision": "fp16"}))
    assert trainer.policy.backbone.dtype == torch.float16
    assert game.distance(finish(trainer)) < 0.02


def test_dpo_reaches_the_optimum_from_soft_labels(tmp_path):
    game = TokenGame(tmp_path)
    texts = [" " + " ".join(WORDS[token] for token in reply) for reply in game.replies]
    prompt, scored = " ".join(WORDS[token] for token in PROMPT), zip(texts, game.rewards(), strict=True)
    rows = [
        {"prompt": prompt, "chosen": a, "rejected": b, "probability": 1 / (1 + math.exp(second - first))}
        for (a, first), (b, second) in combinations(scored, 2)
    ]
    given = {name: value for name, value in game.options().items() if name in DPOOptions.model_fields}
    trainer = DPOTrainer(
        DPOOptions(nll_coef=0, **given | {"data": rows, "batch_size": len(rows), "steps": 120, "learning_rate": 1e-2})
    )
    assert game.distance(trainer) > 0.2
    assert game.distance(finish(trainer)) < 0.02


def test_grpos_sampled_gradient_is_the_enumerated_one(tmp_path):
    """Away from the reference, so that the KL term has a gradient too."""
    game = TokenGame(tmp_path)
    given = game.options() | {"epochs": 1, "group_size": 1000, "batch_size": 30, "max_grad_norm": 1e9}
    trainer = GRPOTrainer(GRPOOptions(**given))
    dice = torch.Generator().manual_seed(0)
    trainer.load_weights(
        {name: w + 0.04 * torch.randn(w.shape, generator=dice) for name, w in trainer.weights().items()}
    )
    trainer.export(tmp_path / "moved")
    policy, reference = game.load("moved").requires_grad_(True), game.load("start")
    trainer.step()

    chances = game.logp(policy).detach().exp()
    rewards = torch.tensor(game.rewards()) / trainer.collector.scale
    tokens = sum(chance * len(reply) for chance, reply in zip(chances, game.replies, strict=True))

    def gradient(beta):
        total = 0
        for reply, chance, advantage in zip(game.replies, chances, rewards - chances @ rewards, strict=True):
            logp = tiny.stock_logp(policy, PROMPT, reply)
            gap = tiny.stock_logp(reference, PROMPT, reply) - logp
            total += chance * (-advantage * logp + beta * (gap.exp() - gap - 1)).sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(total / tokens, list(policy.parameters()))])

    found, exact = tiny.moments(trainer.optimiser) * 10, gradient(BETA)
    assert (found - exact).norm() < 0.03 * exact.norm()
    assert (found - gradient(0)).norm() > 0.2 * exact.norm()


@pytest.mark.parametrize("form", ["unbiased", "paper"])
def test_only_the_papers_form_weighs_by_spread_and_length(tmp_path, form):
    game, seen = TokenGame(tmp_path), []
    given = game.options() | {"epochs": 1, "group_size": 6, "batch_size": 2, "max_grad_norm": 1e9, "form": form}
    trainer = GRPOTrainer(GRPOOptions(**given))
    rollout, policy = trainer.collector.collect(0), game.load("start").requires_grad_(True)
    trainer.step()
    for group, scores in zip(rollout.replies.groups, rollout.scores.view(2, 6), strict=True):
        advantages = (scores - scores.mean()) / (scores.std() + 1e-4 if form == "paper" else 1)
        seen += [-a * tiny.stock_logp(policy, PROMPT, r.ids) for a, r in zip(advantages, group.replies, strict=True)]
    assert len({len(each) for each in seen}) > 1
    (torch.stack([each.mean() for each in seen]) if form == "paper" else torch.cat(seen)).mean().backward()
    expected = torch.cat([weight.grad.flatten() for weight in policy.parameters()])
    torch.testing.assert_close(tiny.moments(trainer.optimiser) * 10, expected, atol=1e-5, rtol=1e-4)
