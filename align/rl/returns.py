"""Returns and advantages.

An episode is `terminated` when it really ends, so nothing follows. It is `truncated` when a limit cuts it: the value
of the state that it reached still counts, but the next column belongs to another episode.

Steps outside a mask are stepped over: they earn nothing, discount nothing and end nothing.
"""

from jaxtyping import Bool, Float
from torch import Tensor

from align.rl.masks import closed_up, move_steps

Steps = Float[Tensor, "*batch time"]
Flags = Bool[Tensor, "*batch time"]


def discounted_returns(rewards: Steps, ends: Flags, gamma: float) -> Steps:
    """G_t = r_t + γ G_{t+1}, starting afresh after each step marked in `ends`.

    Each round doubles the `span` of steps that every sum covers, so there are log₂ T rounds.
    """
    returns = rewards.clone()
    ended = ends.clone()
    span = 1
    while span < rewards.shape[-1]:
        returns[..., :-span] += gamma**span * returns[..., span:].masked_fill(ended[..., :-span], 0.0)
        ended[..., :-span] = ended[..., :-span] | ended[..., span:]
        span *= 2
    return returns


def td_target(rewards: Steps, next_values: Steps, terminated: Flags, gamma: float) -> Steps:
    """r_t + γ V(s_{t+1}), where a terminal state is worth nothing."""
    return rewards + gamma * next_values.masked_fill(terminated, 0.0)


def td_error(rewards: Steps, values: Steps, next_values: Steps, terminated: Flags, gamma: float) -> Steps:
    """δ_t = r_t + γ V(s_{t+1}) - V(s_t)."""
    return td_target(rewards, next_values, terminated, gamma) - values


def gae(
    rewards: Steps,
    values: Steps,
    next_values: Steps,
    terminated: Flags,
    truncated: Flags,
    mask: Flags | None = None,
    gamma: float = 1.0,
    lam: float = 0.95,
) -> tuple[Steps, Steps]:
    """Advantages A_t = Σ_k (γλ)^k δ_{t+k}, and the critic's targets A_t + V(s_t) (Schulman et al. 2016, eq. 16).

    `next_values` are those of the states really reached, never of a reset: before a gap in the mask, that is the state
    in which the policy next acts. Steps outside the mask give zero.
    """
    errors = td_error(rewards, values, next_values, terminated, gamma)
    ends = terminated | truncated
    if mask is None or mask.all():
        advantages = discounted_returns(errors, ends, gamma * lam)
        return advantages, advantages + values
    closed = closed_up(mask)
    sums = discounted_returns(move_steps(errors, mask, closed), move_steps(ends, mask, closed), gamma * lam)
    advantages = move_steps(sums, closed, mask)
    return advantages, (advantages + values).masked_fill(~mask, 0.0)
