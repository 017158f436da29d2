"""Advantages with no critic: the replies to one prompt are each other's baseline."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

Groups = Float[Tensor, "prompts replies"]


def group_relative(rewards: Groups, by_spread: bool = False) -> Groups:
    """r - mean(r), and with `by_spread` over std(r) as in Shao et al. 2024. Equal rewards give exactly 0."""
    shifted = rewards - rewards[:, :1]
    centred = shifted - shifted.mean(1, keepdim=True)
    if by_spread:
        return centred / (shifted.std(1, keepdim=True) + 1e-4)
    return centred


def leave_one_out(rewards: Groups) -> Groups:
    """r_i less the mean of the others, which makes the policy gradient unbiased (Kool et al. 2019)."""
    size = rewards.shape[1]
    return group_relative(rewards) * size / (size - 1)


def within_groups(
    advantage: Callable[[Groups], Groups], rewards: Float[Tensor, " replies"], groups: Int[Tensor, " replies"]
) -> Float[Tensor, " replies"]:
    """Apply `group_relative` or `leave_one_out` to groups of any sizes. `groups` holds each reply's group number.

    A reply that is alone in its group has no baseline, and gets 0.
    """
    sorted_groups, order = groups.sort(stable=True)
    _, sizes = sorted_groups.unique_consecutive(return_counts=True)
    size_of_own_group = sizes.repeat_interleave(sizes)
    advantages = torch.zeros_like(rewards)
    for size in set(sizes.tolist()) - {1}:
        rows = order[size_of_own_group == size].view(-1, size)
        advantages[rows] = advantage(rewards[rows])
    return advantages
