"""Finding and moving the steps that count, where a mask may have gaps.

In a conversation, a gap is what a user, a tool or an environment wrote between two of the model's turns.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Steps = Float[Tensor, "*batch time"]
Mask = Bool[Tensor, "*batch time"]


def first_steps(mask: Mask) -> Mask:
    """Mark the first step that counts in each row."""
    return mask & (mask.cumsum(-1) == 1)


def last_steps(mask: Mask) -> Mask:
    """Mark the last step that counts in each row."""
    return mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))


def at_next_step(values: Steps, mask: Mask) -> Steps:
    """Give each step that counts the value of the next one in its row that does. All other steps get 0."""
    has_next = mask & ~last_steps(mask)
    is_next = mask & ~first_steps(mask)
    return torch.zeros_like(values).masked_scatter(has_next, values[is_next])


def closed_up(mask: Mask) -> Mask:
    """Return the mask that these steps have once they are moved to the front of their rows."""
    return torch.arange(mask.shape[-1], device=mask.device) < mask.sum(-1, keepdim=True)


def move_steps(steps: Tensor, source: Mask, target: Bool[Tensor, "..."]) -> Tensor:
    """Put the steps inside `source` at the places inside `target`, in order, with 0 everywhere else."""
    return steps.new_zeros(target.shape).masked_scatter(target, steps[source])
