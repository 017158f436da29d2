import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from align import rl

NO, YES = tensor([False]), tensor([True])


@st.composite
def steps(draw):
    random = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.integers(1, 4)), draw(st.integers(1, 9))
    rewards, values = torch.randn(2, *shape, generator=random, dtype=torch.float64)
    terminated = torch.rand(shape, generator=random) < 0.25
    terminated[:, -1] = True
    return rewards, values, values.roll(-1, 1), terminated, torch.zeros_like(terminated)


def test_returns_start_afresh_at_each_end():
    returns = rl.discounted_returns(tensor([1.0, 2, 4, 8]), tensor([False, True, False, False]), 0.5)
    assert returns.tolist() == [2, 2, 8, 8]


@given(st.lists(st.tuples(st.floats(-5, 5), st.sampled_from([False] * 9 + [True])), max_size=70), st.floats(0, 1))
def test_returns_keep_their_recurrence(rows, gamma):
    expected = [0.0]
    for reward, end in reversed(rows):
        expected.insert(0, reward + (0 if end else gamma * expected[0]))
    rewards, ends = tensor([r for r, _ in rows]), tensor([end for _, end in rows], dtype=torch.bool)
    assert rl.discounted_returns(rewards, ends, gamma).tolist() == pytest.approx(expected[:-1], abs=1e-4)


@given(st.floats(-3, 3), st.floats(-5, 5), st.floats(0, 1))
def test_the_surrogate_is_the_papers(log_ratio, advantage, clip):
    ratio = math.exp(log_ratio)
    expected = -min(ratio * advantage, min(max(ratio, 1 - clip), 1 + clip) * advantage)
    assert float(rl.clipped_surrogate(tensor(log_ratio), tensor(advantage), clip)) == pytest.approx(expected, abs=1e-4)


def test_a_cut_episode_bootstraps_and_an_ended_one_does_not():
    one, ten, zero = tensor([1.0]), tensor([10.0]), tensor([0.0])
    assert rl.gae(one, zero, ten, NO, YES, gamma=0.9)[1] == pytest.approx(10)
    assert rl.gae(one, zero, ten, YES, NO, gamma=0.9)[1] == pytest.approx(1)
    assert rl.gae(one, zero, ten, NO, NO, gamma=0.9)[1] == pytest.approx(10)  # a rollout that ends inside an episode


@pytest.mark.parametrize("terminated", [True, False])
def test_the_trace_stops_at_both_kinds_of_end(terminated):
    end, zeros = tensor([True, False]), torch.zeros(2)
    advantages, _ = rl.gae(tensor([1.0, 100]), zeros, zeros, end & terminated, end & (not terminated), lam=1.0)
    assert advantages.tolist() == [1, 100]


@given(steps(), st.floats(0, 1))
def test_gae_is_the_td_error_at_lambda_0_and_the_return_less_the_value_at_1(batch, gamma):
    rewards, values, next_values, terminated, _ = batch
    assert_close(rl.gae(*batch, gamma=gamma, lam=0.0)[0], rl.td_error(rewards, values, next_values, terminated, gamma))
    assert_close(rl.gae(*batch, gamma=gamma, lam=1.0)[0], rl.discounted_returns(rewards, terminated, gamma) - values)


@given(steps())
def test_gae_ignores_what_is_outside_the_mask(batch):
    padded = [torch.cat([x, torch.full_like(x, math.nan if x.is_floating_point() else 0)], 1) for x in batch]
    width = batch[0].shape[1]
    mask = (torch.arange(2 * width) < width).expand(len(batch[0]), -1)
    for found, expected in zip(rl.gae(*padded, mask), rl.gae(*batch), strict=True):
        assert_close(found, torch.cat([expected, torch.zeros_like(expected)], 1))


def test_the_surrogate_is_flat_only_where_the_ratio_has_gained():
    log_ratio = tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss = rl.clipped_surrogate(log_ratio, tensor([1.0, -1, 1, -1, 2]))
    assert_close(loss, tensor([-1.2, 1.5, -0.5, 0.8, -2.2]))
    assert_close(torch.autograd.grad(loss.sum(), log_ratio)[0], tensor([0, 1.5, -0.5, 0, -2.2]))


def test_a_clipped_value_gains_nothing_past_the_clip():
    values, returns = tensor([1.0, -1.0]), tensor([1.0, 1.0])
    assert_close(rl.value_loss(values, returns), tensor([0.0, 2.0]))
    assert_close(rl.value_loss(values, returns, torch.zeros(2), 0.2), tensor([0.32, 2.0]))


def test_entropy_allows_impossible_actions():
    assert_close(rl.entropy(tensor([[0.5, 0.5, 0.0], [1.0, 0.0, 0.0]]).log()), tensor([math.log(2), 0.0]))


def test_the_squashed_gaussians_worked_value():
    zeros = torch.zeros(2)
    assert float(rl.squashed_log_prob(torch.ones(2), zeros, zeros)) == pytest.approx(-1.1028, abs=1e-4)
    assert rl.squashed_log_prob(torch.full((2,), 50.0), zeros, zeros).isfinite()


def test_kl_estimators_average_to_the_kl():
    p, q = tensor([0.5, 0.3, 0.2]), tensor([0.45, 0.3, 0.25])
    means = {name: float(p @ rl.kl_estimate(p.log(), q.log(), name)) for name in ("k1", "k2", "k3")}
    exact = float(p @ (p / q).log())
    assert means["k1"] == pytest.approx(exact, rel=1e-4) == means["k3"]
    assert means["k2"] == pytest.approx(exact, rel=0.1)
    assert (rl.kl_estimate(p.log(), q.log(), "k3") >= 0).all()


def test_the_score_lands_on_the_last_token_and_each_token_pays():
    mask = tensor([[True, True, False], [True, True, True], [False, False, False]])
    rewards = rl.kl_shaped_rewards(tensor([5.0, 7, 9]), torch.ones(3, 3), mask, 0.5)
    assert rewards.tolist() == [[-0.5, 4.5, 0], [-0.5, -0.5, 6.5], [0, 0, 0]]


def test_beta_is_fixed_without_a_target_and_follows_one():
    betas = []
    for target, kl in [(None, 100.0), (10.0, 100.0), (10.0, 0.0), (10.0, 11.0)]:
        (coefficient := rl.KLCoefficient(1.0, target)).observe(kl)
        betas.append(coefficient.beta)
    assert betas == pytest.approx([1, 1.02, 0.98, 1.01])


def test_whitening_uses_only_the_mask():
    assert_close(rl.whiten(tensor([1.0, 3, 99]), tensor([True, True, False])), tensor([-1.0, 1, 0]))


@given(st.floats(-1e6, 1e6), st.integers(1, 50))
def test_equal_values_whiten_to_zero(value, count):
    assert rl.whiten(torch.full((count,), value)).abs().max() < 1e-3


def test_bradley_terry_with_margins_and_soft_labels():
    one, zero = tensor([1.0]), tensor([0.0])
    assert float(rl.bradley_terry(one, zero)) == pytest.approx(math.log(1 + math.exp(-1)))
    assert float(rl.bradley_terry(one, zero, margin=1.0)) == pytest.approx(math.log(2))
    best = tensor([0.8]).logit().requires_grad_()
    assert float(torch.autograd.grad(rl.bradley_terry(best, zero, 0.8), best)[0]) == pytest.approx(0, abs=1e-6)
    assert rl.bradley_terry(tensor([-1e4]), zero).isfinite()


def test_the_rate_warms_up_then_falls_and_no_step_has_none():
    assert [rl.Schedule(10, 0.2).share(step) for step in (0, 1, 9)] == pytest.approx([0.5, 0.9, 0.1])
    assert rl.Schedule(1, 0.05).share(0) == 1


def test_an_extended_schedule_warms_up_from_where_it_was_to_a_fresh_runs_rate():
    longer = rl.Schedule(10, 0.2).extended(6, 26)
    assert longer.share(6) == pytest.approx(0.5 + 1 / 5.2)
    assert list(map(longer.share, range(7, 26))) == pytest.approx(list(map(rl.Schedule(26, 0.2).share, range(7, 26))))


def test_wilsons_worked_interval_widens_when_outcomes_go_together():
    outcomes = (torch.arange(100) < 80).double()
    assert rl.share_interval(outcomes, torch.arange(100)) == pytest.approx([0.711, 0.867], abs=2e-3)
    low, high = rl.share_interval(outcomes, torch.arange(100) // 10)
    assert high - low > 0.4
    assert rl.share_interval(torch.ones(10), torch.arange(10)) == pytest.approx([0.722, 1], abs=1e-3)
