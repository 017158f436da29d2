"""How far a rollout's updates have moved the policy, and shortening an update that went too far."""

import math

from torch import Tensor

from align import lm, rl
from align.rollouts.collector import Rollout

SAMPLED_SHARE = 1 / 8  # of a rollout's tokens. A pass over all of them would slow a step by about a sixth
FEWEST_TOKENS = 64
MOST_CUTS = 8  # to one update
DEEPEST_CUT = 0.1  # the least that one cut keeps
AIM = 0.8  # of the limit, so that one cut is usually enough


def update_kl(old_logp: Tensor, outputs: lm.Outputs) -> float:
    """The KL in nats a token from the policy that sampled some replies to the one that gave these outputs."""
    return float(rl.masked_mean(rl.kl_estimate(old_logp, outputs.logp, "k3"), outputs.mask))


def measure(policy: lm.Model, rollout: Rollout, old_logp: Tensor) -> float:
    """Estimate `update_kl` for the policy as it is now, on the rollout's first few replies."""
    tokens_so_far = rollout.mask.sum(1).cumsum(0)
    wanted = max(SAMPLED_SHARE * int(tokens_so_far[-1]), FEWEST_TOKENS)
    count = min(int((tokens_so_far < wanted).sum()) + 1, len(old_logp))
    outputs = lm.infer(policy, rollout.groups(range(count)), "logp", rollout.mask.shape[1])
    return update_kl(old_logp[:count], outputs)


def shorten(optimiser: lm.Optimiser, rollout: Rollout, old_logp: Tensor, limit: float) -> tuple[float, float]:
    """Scale back a rollout's only update until it has moved the policy no more than `limit` nats a token.

    Returns how far the policy has then moved, and the share of the update that is kept.
    """
    moved, kept = measure(optimiser.model, rollout, old_logp), 1.0
    for _ in range(MOST_CUTS):
        if moved <= limit:
            break
        factor = math.sqrt(AIM * limit / moved) if math.isfinite(moved) else 0.0  # KL grows as the step's square
        factor = max(factor, DEEPEST_CUT)
        optimiser.take_back(kept * (1 - factor))
        kept *= factor
        moved = measure(optimiser.model, rollout, old_logp)
    return moved, kept
