import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import align
from align import lm, rl
from tests import tiny

pytestmark = pytest.mark.parametrize("command", ["grpo", "rloo"])


def test_held_out_reward_rises(base_model, command):
    options = tiny.online(base_model, steps=25, learning_rate=3e-3, eval_fraction=0.3, group_size=4)
    summary = getattr(align, f"train_{command}")(**options)
    assert summary["eval"]["reward_after"] > summary["eval"]["reward_before"] + 3 * summary["eval"]["gain_error"]


def test_equal_rewards_leave_the_policy_alone(base_model, command):
    trainer = tiny.trainer(command, base_model, reward=lambda: 0.7, beta=0)
    assert trainer.step()["rejected"] == 0
    assert not tiny.moments(trainer.optimiser).any()


def test_a_users_functions_replace_the_baseline_and_the_loss(base_model, command):
    seen = {}

    def advantage(rewards, groups, mask):
        seen["groups"] = groups.tolist()
        return 3.0 * mask

    trainer = tiny.trainer(
        command,
        base_model,
        advantage=advantage,
        loss=lambda log_ratio, advantages: advantages + log_ratio,
        batch_size=2,
    )
    assert trainer.step()["loss"] == pytest.approx(3, abs=1e-4)
    assert seen["groups"] == [0, 0, 1, 1]


def test_a_group_shares_its_prompt_and_grpo_needs_no_pass_for_old_log_probabilities(base_model, command, monkeypatch):
    trainer = tiny.trainer(command, base_model, precision="bf16", group_size=4, max_new_tokens=16, learning_rate=1e-4)
    passes, infer = [], lm.infer

    def counted(model, groups, *rest):
        passes.append((model, [len(group.replies) for group in groups]))
        return infer(model, groups, *rest)

    monkeypatch.setattr(lm, "infer", counted)
    trainer.step()
    *before_the_update, (_, measured) = passes
    models = [trainer.reference, trainer.policy] if command == "rloo" else [trainer.reference]
    assert before_the_update == [(model, [4] * 8) for model in models]
    assert sum(measured) <= 5  # of 32 replies, for update_kl


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_old_log_probabilities_are_those_of_the_policy_that_sampled(base_model, command, precision):
    trainer = tiny.trainer(command, base_model, precision=precision)
    trainer.step()  # away from the reference
    rollout = trainer.collector.collect(1)
    logp = lm.infer(trainer.policy, rollout.replies.groups, "logp").logp
    expected = float((logp - rollout.ref_logp).sum(1).mean())
    assert abs(expected) > 0.02
    assert trainer.step()["kl"] == pytest.approx(expected, abs=1e-3)


@given(rewards=st.lists(st.floats(-5, 5), min_size=2, max_size=6), shift=st.floats(-5, 5))
def test_baselines_ignore_a_shift_and_leave_one_out_does(command, rewards, shift):
    scores = torch.tensor([rewards])
    others = [sum(rewards) - (own if command == "rloo" else 0) for own in rewards]
    expected = scores - torch.tensor([others]) / (len(rewards) - (command == "rloo"))
    found = (rl.leave_one_out if command == "rloo" else rl.group_relative)(scores + shift)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
