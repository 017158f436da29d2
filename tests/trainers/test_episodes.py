"""Each online trainer's update on a hand-made rollout with gaps and unequal groups, against a plain computation."""

from statistics import fmean, stdev

import pytest
import torch

from align import lm
from align.records import Example, Group, Reply, Response
from align.rollouts.calibration import Calibration
from align.rollouts.sampling import Replies
from tests import tiny

BETA, GAMMA, LAM = 0.3, 0.9, 0.8
GROUPS = [
    Group(
        [5, 6, 7],
        (
            Reply([10, 11, 12, 13, 14, 15, 16], trained=[1, 1, 0, 0, 1, 0, 1]),
            Reply([20, 21, 22]),
            Reply([30, 31, 32, 33, 34], trained=[1, 0, 1, 0, 0]),
        ),
    ),
    Group([8, 9], (Reply([40, 41, 42, 43], trained=[0, 1, 0, 1]),)),
    Group([5, 9], (Reply([50, 51, 52], trained=[1, 0, 1]), Reply([60], ended=False))),
]
EPISODES = [(number, group.prompt, reply) for number, group in enumerate(GROUPS) for reply in group.replies]
OWN = [[place for place, own in enumerate(reply.trained or [1] * len(reply.ids)) if own] for *_, reply in EPISODES]
SCORES = {"10": 1.0, "20": -2.0, "30": 0.5, "40": 3.0, "50": -1.0, "60": 1.5}  # by a reply's first token
TOKEN_REWARDS = {"11": 0.25, "12": 0.5, "34": -0.75, "40": 2.0}
# On the model's own tokens: what another's token earns goes to the one before it, or else to the first.
REWARDS = [[0, 0.75, 0, 1.0], [0, 0, -2.0], [0, -0.25], [2.0, 3.0], [0, -1.0], [1.5]]


def score(tokens):
    return SCORES.get(tokens[0], 0.0)


def token_rewards(tokens):
    return [TOKEN_REWARDS.get(token, 0.0) for token in tokens]


def hand_made_trainer(command, model, **changes):
    """Its policy has left the reference, and its next rollout is `GROUPS`."""
    given = {"reward": [score, token_rewards], "beta": BETA, "minibatches": 1, "max_grad_norm": 1e9, "micro_tokens": 12}
    trainer = tiny.trainer(command, model, **given | changes)
    dice = torch.Generator().manual_seed(0)
    trainer.load_weights({n: w + 0.02 * torch.randn(w.shape, generator=dice) for n, w in trainer.weights().items()})
    examples = [Example(f"prompt {number}") for number in range(len(GROUPS))]
    responses = [
        Response(examples[number], "text", [str(token) for token in reply.ids], reply.ids)
        for number, _, reply in EPISODES
    ]
    sampled = lm.infer(trainer.policy, GROUPS, "logp")
    replies = Replies(GROUPS, responses, sampled.logp.masked_fill(~sampled.mask, -7.0))  # which must count for nothing
    trainer.collector.calibration = Calibration(0.0, 1.0)
    trainer.collector.collect = lambda step: trainer.collector.rollout_of(replies)
    return trainer


def own_logp(model):
    return [
        tiny.stock_logp(model, prompt, reply.ids)[own] for (_, prompt, reply), own in zip(EPISODES, OWN, strict=True)
    ]


def stock_models(trainer, start):
    """Return the policy, and each episode's log-probabilities under it and under the reference."""
    trainer.export("policy")
    policy = tiny.stock("policy")
    return policy, own_logp(policy), [logp.detach() for logp in own_logp(tiny.stock(start))]


def kl_shaped(logp, ref_logp):
    return [torch.tensor(r) - BETA * (p.detach() - q) for r, p, q in zip(REWARDS, logp, ref_logp, strict=True)]


def group_of(row, totals):
    return [total for total, (number, *_) in zip(totals, EPISODES, strict=True) if number == EPISODES[row][0]]


def assert_gradient(trainer, policy, loss):
    loss.backward()
    expected = torch.cat([weight.grad.flatten() for weight in policy.parameters()])
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(tiny.moments(trainer.optimiser) * 10, expected, atol=2e-5, rtol=1e-3)


def test_ppo_pays_earlier_turns_through_the_gaps(base_model):
    trainer = hand_made_trainer("ppo", base_model, gamma=GAMMA, lam=LAM)
    head = trainer.critic.head.weight
    head.data.copy_(0.1 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0)))
    values = [row[own] for row, own in zip(lm.infer(trainer.critic, GROUPS, "values").values, OWN, strict=True)]
    policy, logp, ref_logp = stock_models(trainer, base_model)
    advantages = []
    for rewards, own_values in zip(kl_shaped(logp, ref_logp), values, strict=True):
        backwards, next_value = [0.0], 0.0
        for reward, value in zip(rewards.flip(0).tolist(), own_values.flip(0).tolist(), strict=True):
            backwards.append(reward + GAMMA * next_value - value + GAMMA * LAM * backwards[-1])
            next_value = value
        advantages += reversed(backwards[1:])
    advantages = torch.tensor(advantages)

    metrics = trainer.step()
    assert metrics["value_loss"] == pytest.approx(float(advantages.square().mean() / 2), rel=1e-4)
    whitened = (advantages - advantages.mean()) / advantages.std(correction=0)
    assert_gradient(trainer, policy, -(whitened * torch.cat(logp)).mean())


@pytest.mark.parametrize("form", ["unbiased", "paper"])
def test_grpo_takes_each_groups_own_mean(base_model, form):
    trainer = hand_made_trainer("grpo", base_model, form=form)
    policy, logp, ref_logp = stock_models(trainer, base_model)
    totals, losses = [sum(rewards) for rewards in REWARDS], []
    for row, total in enumerate(totals):
        group = group_of(row, totals)
        advantage = total - fmean(group)
        if form == "paper" and len(group) > 1:
            advantage /= stdev(group) + 1e-4
        gap = ref_logp[row] - logp[row]
        losses.append(-advantage * logp[row] + BETA * (gap.exp() - gap - 1))
    trainer.step()
    terms = torch.stack([each.mean() for each in losses]) if form == "paper" else torch.cat(losses)
    assert_gradient(trainer, policy, terms.mean())


def test_rloo_leaves_one_out_of_each_group_and_a_lone_reply_gets_no_advantage(base_model):
    trainer = hand_made_trainer("rloo", base_model)
    policy, logp, ref_logp = stock_models(trainer, base_model)
    totals, losses = [float(rewards.sum()) for rewards in kl_shaped(logp, ref_logp)], []
    for row, total in enumerate(totals):
        group = group_of(row, totals)
        baseline = (sum(group) - total) / (len(group) - 1) if len(group) > 1 else total
        losses.append(-(total - baseline) * logp[row])
    trainer.step()
    assert_gradient(trainer, policy, torch.cat(losses).mean())


@pytest.mark.parametrize("command", ["ppo", "grpo", "rloo"])
def test_metrics_count_only_the_models_tokens_over_several_minibatches(base_model, command):
    trainer = hand_made_trainer(command, base_model, minibatches=3, epochs=2, max_update_kl=None)
    _, logp, ref_logp = stock_models(trainer, base_model)
    own = torch.cat(logp).detach()
    metrics = trainer.step()
    assert metrics["updates"] == 6
    assert metrics["length"] == pytest.approx(14 / 6)
    assert metrics["cut_off"] == pytest.approx(1 / 6)
    assert metrics["reward"] == pytest.approx(fmean(map(sum, REWARDS)))
    assert metrics["kl"] == pytest.approx(float((own - torch.cat(ref_logp)).sum() / 6), abs=1e-4)
    assert metrics["entropy"] == pytest.approx(float(-own.mean()), abs=1e-4)
    for name in ("kl", "advantages"):
        assert [bool(value) for value in metrics["samples"][0][name]] == GROUPS[0].replies[0].trained


@pytest.mark.parametrize("command", ["ppo", "grpo", "rloo"])
def test_a_users_advantage_sees_each_episode_closed_up(base_model, command):
    seen = {}

    def advantage(rewards, terminated, mask, groups):
        seen.update(rewards=rewards, ends=terminated, mask=mask, groups=groups)
        return mask.cumsum(1)

    metrics = hand_made_trainer(command, base_model, advantage=advantage, beta=0).step()
    assert seen["groups"].tolist() == [0, 0, 0, 1, 2, 2]
    assert seen["mask"].tolist() == [[place < len(own) for place in range(7)] for own in OWN]
    assert seen["ends"].nonzero().tolist() == [[row, len(own) - 1] for row, own in enumerate(OWN)]
    assert [row[: len(own)] for row, own in zip(seen["rewards"].tolist(), OWN, strict=True)] == REWARDS
    assert metrics["samples"][0]["advantages"] == [1, 2, 0, 0, 3, 0, 4]


def test_rows_are_selected_under_their_own_prompts(base_model):
    rollout = hand_made_trainer("rloo", base_model).collect()
    assert rollout.groups([1, 2, 3, 5]) == [
        Group(GROUPS[0].prompt, GROUPS[0].replies[1:]),
        GROUPS[1],
        Group(GROUPS[2].prompt, GROUPS[2].replies[1:]),
    ]
