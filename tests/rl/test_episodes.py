"""Masks with gaps, and groups of unequal size."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from align import rl

rates = st.floats(0, 1)


@st.composite
def episodes_with_gaps(draw):
    """Rows hold several episodes. Outside the mask, numbers are NaN and flags are random."""
    random = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.integers(1, 4)), draw(st.integers(1, 12))
    mask = torch.rand(shape, generator=random) < 0.6
    numbers = torch.randn(3, *shape, generator=random, dtype=torch.float64).masked_fill(~mask, math.nan)
    flags = torch.rand(2, *shape, generator=random) < 0.15
    return rl.Episodes(*numbers, *flags, mask)


@given(episodes_with_gaps(), rates, rates)
def test_gae_over_a_mask_with_gaps_equals_gae_over_the_same_steps_closed_up(episodes, gamma, lam):
    *steps, mask = vars(episodes).values()
    found = episodes.gae(gamma, lam)
    for row, counts in enumerate(mask):
        expected = rl.gae(*(each[row, counts] for each in steps), gamma=gamma, lam=lam)
        for with_gaps, closed_up in zip(found, expected, strict=True):
            assert_close(with_gaps[row, counts], closed_up)
            assert not with_gaps[row, ~counts].any()


@given(episodes_with_gaps(), rates, rates)
def test_a_reply_with_gaps_is_one_episode_whose_next_value_is_the_next_counted_steps(episodes, gamma, lam):
    rewards, values, mask = episodes.rewards, episodes.values, episodes.mask
    advantages, _ = rl.Episodes.of_replies(rewards, values, mask).gae(gamma, lam)
    for row, counts in enumerate(mask):
        expected, next_value = 0.0, 0.0
        for place in reversed(counts.nonzero()[:, 0].tolist()):
            expected = float(rewards[row, place] + gamma * next_value - values[row, place]) + gamma * lam * expected
            next_value = values[row, place]
            assert float(advantages[row, place]) == pytest.approx(expected)


@given(episodes_with_gaps(), rates, rates)
def test_a_row_for_each_episode_changes_no_advantage(episodes, gamma, lam):
    unbroken, source_rows = episodes.one_per_row()
    assert_close(unbroken.gae(gamma, lam)[0][unbroken.mask], episodes.gae(gamma, lam)[0][episodes.mask])
    assert torch.equal(unbroken.terminated | unbroken.truncated, rl.last_steps(unbroken.mask))
    assert torch.equal(source_rows.repeat_interleave(unbroken.mask.sum(1)), episodes.mask.nonzero()[:, 0])


@pytest.mark.parametrize("advantage", [rl.leave_one_out, rl.group_relative, partial(rl.group_relative, by_spread=True)])
@given(st.lists(st.tuples(st.integers(0, 4), st.floats(-5, 5)), min_size=1, max_size=12))
def test_each_group_is_its_own_baseline_whatever_its_size(advantage, replies):
    groups, rewards = (torch.tensor(column) for column in zip(*replies, strict=True))
    found = rl.within_groups(advantage, rewards, groups)
    for number in groups.unique():
        members = groups == number
        expected = advantage(rewards[members][None])[0] if members.sum() > 1 else torch.zeros(1)
        assert_close(found[members], expected)
