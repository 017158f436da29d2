"""How far a rollout's updates have moved the policy, and shortening an update that went too far."""

import math

from torch import Tensor

from align import lm, rl
from align.rollouts.episodes import Rollout
from align.trainers.minibatches import infer_on

SAMPLED_SHARE = 1 / 8  # of a rollout's tokens. A pass over all of them would slow a step by about a sixth
FEWEST_TOKENS = 64
MOST_BACKTRACKS = 8  # of one update
SMALLEST_FACTOR = 0.1  # by which one backtrack scales the update
TARGET_SHARE = 0.8  # of the limit is aimed for, so that one backtrack is usually enough


def update_kl(old_logp: Tensor, outputs: lm.Outputs) -> float:
    """Return the KL, in nats a token, from the policy that sampled some replies to the one that gave these outputs."""
    return float(rl.masked_mean(rl.kl_estimate(old_logp, outputs.logp, "k3"), outputs.mask))


def measure(policy: lm.Model, rollout: Rollout, old_logp: Tensor) -> float:
    """Estimate `update_kl` for the policy as it is now, on the rollout's first few replies."""
    tokens_so_far = rollout.mask.sum(1).cumsum(0)
    wanted = max(SAMPLED_SHARE * int(tokens_so_far[-1]), FEWEST_TOKENS)
    count = min(int((tokens_so_far < wanted).sum()) + 1, len(old_logp))
    outputs = infer_on(policy, rollout, list(range(count)), "logp")
    return update_kl(old_logp[:count], outputs)


def shorten(optimiser: lm.Optimiser, rollout: Rollout, old_logp: Tensor, limit: float) -> tuple[float, float]:
    """Scale back a rollout's only update until it has moved the policy no more than `limit` nats a token.

    Returns how far the policy has then moved, and the share of the update that is kept.
    """
    moved = measure(optimiser.model, rollout, old_logp)
    kept = 1.0
    for _ in range(MOST_BACKTRACKS):
        if moved <= limit:
            break
        factor = math.sqrt(TARGET_SHARE * limit / moved) if math.isfinite(moved) else 0.0  # KL grows as step²
        factor = max(factor, SMALLEST_FACTOR)
        optimiser.take_back(kept * (1 - factor))
        kept *= factor
        moved = measure(optimiser.model, rollout, old_logp)
    return moved, kept
