import json
import math
from dataclasses import replace

import pytest
import torch

import align
from align import UserError, lm
from align.options import PPOOptions
from align.rollouts.calibration import Calibration
from align.trainers import PPOTrainer
from tests import tiny
from tests.tiny import letters, online


def trainer(model, **changes):
    return PPOTrainer(PPOOptions(**online(model, **changes)))


def weights(model):
    return {name: weight.clone() for name, weight in model.named_parameters()}


@pytest.fixture(scope="module")
def reward_run(base_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("reward") / "run"
    align.train_reward(model=base_model, data=tiny.pairs(), out=out, steps=3, learning_rate=1e-2)
    return out


@pytest.mark.parametrize("architecture", ["gpt2", "bloom"])
def test_held_out_reward_rises_and_stock_transformers_loads_the_result(architecture, tmp_path):
    start = tiny.write_model(tmp_path / "start", architecture)
    summary = align.train_ppo(
        **online(start, steps=20, batch_size=32, learning_rate=3e-3, out="run", eval_fraction=0.3)
    )
    results = summary["eval"]
    assert results["reward_after"] > results["reward_before"] + 3 * results["gain_error"]
    assert results["kl"] > 0
    assert results["win_rate"] > 0.6
    group = align.records.Group([5, 6], (align.records.Reply([7, 8]),))
    ours = tiny.policy("run")([group], "logp").logp[0]
    torch.testing.assert_close(ours, tiny.stock_logp(tiny.stock("run/model"), [5, 6], [7, 8]), atol=1e-4, rtol=0)
    assert not torch.allclose(ours, tiny.stock_logp(tiny.stock(start), [5, 6], [7, 8]), atol=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_before_the_first_update_the_ratio_is_1_and_the_kl_is_0(base_model, precision):
    """The model has dropout, and the temperature is not 1."""
    log_ratios = []

    def loss(log_ratio, advantages, mask):
        log_ratios.append(log_ratio.detach()[mask])
        return -advantages * log_ratio

    ppo = trainer(base_model, temperature=0.6, minibatches=1, precision=precision, loss=loss)
    log_ratios.clear()  # the function has been tried on made-up numbers
    metrics = ppo.step()
    assert abs(metrics["kl"]) < 1e-4
    assert torch.cat(log_ratios).square().mean() / 2 < 1e-8
    assert metrics["sampler_gap"] < 0.05


def test_the_reference_and_reward_model_never_change_and_every_other_weight_does(base_model, reward_run):
    ppo = trainer(base_model, reward=reward_run)
    roles = {
        "reference": ppo.reference,
        "reward": ppo.reward.sole_scorer.model,
        "policy": ppo.policy,
        "critic": ppo.critic,
    }
    before = {role: weights(model) for role, model in roles.items()}
    ppo.step()
    for role, model in roles.items():
        same = [torch.equal(before[role][name], weight) for name, weight in model.named_parameters()]
        assert all(same) if role in ("reference", "reward") else not any(same), role


def test_the_critic_starts_from_a_reward_model_that_shares_the_tokenizer_and_otherwise_from_zero(
    base_model, reward_run
):
    ppo = trainer(base_model, reward=reward_run)
    torch.testing.assert_close(ppo.critic.head.weight, ppo.reward.sole_scorer.model.head.weight / ppo.collector.scale)
    assert not trainer(base_model).critic.head.weight.any()


def test_the_critic_starts_level_with_the_scores_even_if_the_reward_model_rates_unfinished_replies_apart(chat_model):
    align.train_reward(model=chat_model, data=tiny.pairs(), out="reward", steps=5, learning_rate=1e-2)
    ppo = trainer(chat_model, reward="reward")
    groups, scores = ppo.collector.calibrate()  # the same replies as at the start
    outputs = lm.infer(ppo.critic, groups, "values")
    assert abs((torch.tensor(scores)[:, None] - outputs.values)[outputs.mask].mean()) < 1e-4
    assert ppo.critic.head.bias.abs() > 0.01


def test_the_first_training_pass_gives_the_old_values(base_model, reward_run):
    ppo = trainer(base_model, reward=reward_run, epochs=2, group_size=2)
    rollout = ppo.collector.collect(0)
    expected = lm.infer(ppo.critic, rollout.replies.groups, "values").values
    found, _ = ppo.update_critic(rollout, torch.ones_like(expected))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_micro_batches_and_the_rewards_units_do_not_change_a_run(base_model):
    runs = []
    for changes in ({}, {"micro_tokens": 1}, {"reward": lambda response: 1000 * letters(response) - 7}):
        ppo = trainer(base_model, group_size=2, entropy_coef=0.01, **changes)
        runs.append([[metrics[name] for name in ("kl", "loss", "value_loss")] for metrics in (ppo.step(), ppo.step())])
    for other in runs[1:]:
        torch.testing.assert_close(torch.tensor(other), torch.tensor(runs[0]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("chat", [True, False])
def test_every_stop_id_ends_a_reply_and_is_trained_and_only_a_chat_reply_pays_for_running_out(chat, tmp_path):
    start, stops = tiny.write_model(tmp_path / "start", "llama", tiny.CHATML if chat else None), list(range(100, 130))
    (start / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    collector = trainer(start, reward=lambda: 3.0, batch_size=32).collector
    collector.calibration = Calibration(centre=3.0, scale=1.0, lowest=0.0)
    rollout = collector.collect(0)
    replies = [group.replies[0] for group in rollout.replies.groups]
    assert {reply.ended for reply in replies} == {True, False}
    for reply, mask, score in zip(replies, rollout.mask, rollout.scores, strict=True):
        assert reply.ended == (reply.ids[-1] in [1, *stops])
        assert mask.sum() == len(reply.ids)
        assert score == (-1 if chat and not reply.ended else 0)


@pytest.mark.parametrize(
    "changes", [{"batch_size": 1}, {"reward": lambda: 1.0}, {"max_new_tokens": 1}, {"data": [{"prompt": ""}]}]
)
def test_degenerate_batches_give_finite_updates(base_model, changes):
    ppo = trainer(base_model, **changes)
    metrics = [ppo.step(), ppo.step()][-1]
    assert metrics["rejected"] == 0
    assert all(math.isfinite(value) for name, value in metrics.items() if name != "samples" and value is not None)


def test_replies_that_are_only_a_stop_token_give_finite_updates(tmp_path, reward_run):
    start = tiny.write_model(tmp_path / "start", "gpt2")
    (start / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(1000))}))
    metrics = trainer(start, reward=reward_run).step()
    assert (metrics["length"], metrics["rejected"], metrics["samples"][0]["response"]) == (1, 0, "")


@pytest.mark.parametrize("result", [None, math.nan, math.inf, "1", [1] * 7])
def test_a_reward_that_is_not_a_number_is_refused_with_its_row(base_model, result):
    with pytest.raises(UserError, match=r"returned .* to data, row \d+"):
        trainer(base_model, reward=lambda: result)


def test_updates_stop_when_the_policy_moves_too_far(base_model):
    assert trainer(base_model, epochs=4, learning_rate=1e-5).step()["updates"] == 8
    far = trainer(base_model, learning_rate=0.1)
    assert far.step()["updates"] == 1
    assert {int(state["step"]) for state in far.state_dict()["model"]["adam"].values()} == {1}
    assert not any(weight.grad.any() for weight in far.policy.parameters())


def test_value_coef_scales_the_critics_step(base_model):
    def step_size(**changes):
        ppo = trainer(base_model, minibatches=1, **changes)
        ppo.step()
        return float(ppo.critic.head.weight.detach().norm())  # it starts at zero

    assert step_size(value_coef=0.25) == pytest.approx(0.25 * step_size(), rel=1e-3)
    assert step_size(value_coef=0) == 0 < step_size()


def test_beta_adapts(base_model):
    ppo = trainer(base_model, kl_target=100)
    assert [ppo.step()["beta"] for _ in range(2)] == pytest.approx([0.05, 0.049])


def test_a_preference_file_gives_its_prompts_and_holds_out_the_same_ones_as_reward_training(base_model):
    ppo = trainer(base_model, data=tiny.pairs() * 2)
    reward = align.trainers.RewardTrainer(align.options.RewardOptions(model=base_model, data=tiny.pairs()))
    assert [list(prompt.ids) for prompt in ppo.held_out] == [list(c.group.prompt) for c in reward.held_out]
    assert len(ppo.validation) + len(ppo.held_out) + len(ppo.collector.prompts) == 60


def test_a_users_functions_get_whole_replies_and_their_groups(base_model):
    seen = {}

    def advantage(rewards, groups, terminated, mask, scale):
        seen.update(groups=groups.tolist(), ends=terminated.sum(1).tolist())
        return rewards.sum(1, keepdim=True) * mask * scale

    def loss(log_ratio, advantages, logp, ref_logp, entropy, mask):
        seen.update(entropy=float(entropy.detach()[mask].min()), advantages=advantages)
        return -advantages * log_ratio.exp()

    trainer(base_model, loss=loss, advantage=advantage, batch_size=2, group_size=2, settings={"scale": 0}).step()
    assert (seen["groups"], seen["ends"]) == ([0, 0, 1, 1], [1] * 4)
    assert seen["entropy"] > 1
    assert not seen["advantages"].any()


@pytest.mark.parametrize("architecture", ["llama", "xglm", "bloom"])
def test_a_bf16_step_runs_on_models_with_tables_in_fp32(architecture, tmp_path):
    ppo = trainer(tiny.write_model(tmp_path / "start", architecture), precision="bf16")
    assert ppo.step()["rejected"] == 0
    assert all(table.dtype == torch.float32 for name, table in ppo.policy.named_buffers() if "inv_freq" in name)


def test_rows_of_one_prompt_with_other_columns_all_stay_and_repeats_in_pairs_are_counted(base_model):
    assert trainer(base_model, data=[{"prompt": "a", "answer": n} for n in range(9)]).facts["prompts"] == 9
    assert trainer(base_model, data=tiny.pairs(1) * 3).facts == {
        "prompts": 1,
        "chat": False,
        "left_out": {"its prompt is an earlier row's": 2},
    }


def test_a_sampled_continuation_is_scored_with_no_space_put_in(base_model, reward_run):
    ppo = trainer(base_model, reward=reward_run)
    example = ppo.collector.prompts[0].example
    assert (
        ppo.reward.sole_scorer.renderer.template.render(replace(example, replies=("land",))).replies[0].text
        == f"{example.prompt}land"
    )
