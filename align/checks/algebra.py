"""The properties that need no training: each takes the functions through a small made-up batch."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from align.checks.verdict import require
from align.objectives import Objective, PolicyBatch
from align.options import CheckOptions, resolve
from align.options.shared import ClippedGAEOptions
from align.rl import Episodes
from align.system.functions import refuse_unused

ACTIONS = 3  # in each state of the tree of episodes
DEPTH = 3
STOP = 2  # the action that ends an episode early
TOLERANCE = 1e-4


def _objective(given: dict[str, Any]) -> tuple[Objective, torch.Generator]:
    options = resolve(CheckOptions, given)
    functions = ClippedGAEOptions(loss=options.loss, advantage=options.advantage, settings=options.settings)
    objective = Objective(functions)
    refuse_unused(options.settings, objective.functions)
    return objective, torch.Generator().manual_seed(options.seed)


def _loss_gradient(
    objective: Objective, log_ratio: Tensor, advantages: Tensor, mask: Tensor, *, drifted: bool = False
) -> Tensor:
    """Return how the summed loss changes with each token's log-probability.

    KL and entropy terms add nothing, unless the policy has `drifted` from the reference.
    """
    old_logp = torch.full_like(log_ratio, -1.1)
    logp = (old_logp + log_ratio).requires_grad_()
    ref_logp = old_logp - 2 * log_ratio if drifted else logp.detach()
    entropy = -logp if drifted else -old_logp
    losses = objective.loss(PolicyBatch(logp, old_logp, ref_logp, entropy, advantages, mask))
    return torch.autograd.grad(losses[mask].sum(), logp)[0]


def _advantages(objective: Objective, rewards: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    episodes = Episodes.of_replies(rewards.masked_fill(~mask, 0.0), values.masked_fill(~mask, 0.0), mask)
    return objective.advantages(episodes, torch.zeros(len(mask), dtype=torch.long))


def _batch(random: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Return log-ratios, advantages and a mask, for replies of every length from 1 to 6."""
    mask = torch.arange(6) < torch.tensor([3, 6, 1, 4, 2, 5])[:, None]
    log_ratio, advantages = torch.randn(2, 6, 6, generator=random)
    return 0.15 * log_ratio.masked_fill(~mask, 0.0), advantages.masked_fill(~mask, 0.0), mask


def gradient(**given: Any) -> str:
    """At ratio 1, the update points along the exact policy gradient. Its length is free, as it is to Adam.

    The batch lists every action sequence of a small tree, so it is the uniform policy's exact distribution, and the
    critic's values are exact.
    """
    objective, random = _objective(given)
    actions = torch.tensor(list(product(range(ACTIONS), repeat=DEPTH)))
    mask = F.pad((actions[:, :-1] == STOP).cumsum(1) == 0, (1, 0), value=True)
    states = torch.zeros_like(actions)
    for t in range(1, DEPTH):
        states[:, t] = states[:, t - 1] * ACTIONS + actions[:, t - 1] + 1
    logits = torch.zeros(int(states.max()) + 1, ACTIONS, requires_grad=True)
    rewards = torch.randn(logits.shape, generator=random)[states, actions].masked_fill(~mask, 0.0)
    returns = rewards.flip(1).cumsum(1).flip(1)
    values = torch.zeros(len(logits)).scatter_reduce(0, states.flatten(), returns.flatten(), "mean", include_self=False)

    logp = logits.log_softmax(1)[states, actions]
    expected_return = (logp.sum(1).exp() * rewards.sum(1)).sum()
    (exact,) = torch.autograd.grad(expected_return, logits, retain_graph=True)
    advantages = _advantages(objective, rewards, values[states], mask)
    gradients = _loss_gradient(objective, torch.zeros_like(rewards), advantages, mask)
    (found,) = torch.autograd.grad(logp, logits, -gradients.masked_fill(~mask, 0.0))
    gap = float((F.normalize(found.flatten(), dim=0) - F.normalize(exact.flatten(), dim=0)).norm())
    cosine = float(F.cosine_similarity(found.flatten(), exact.flatten(), 0))
    require(gap <= TOLERANCE, f"the update's cosine with the exact policy gradient is {cosine:.4f}, not 1")
    return f"the update's direction is within {max(gap, 1e-7):.0e} of the exact policy gradient's"


def clipping(**given: Any) -> str:
    """A ratio far along the way that its advantage wants is pushed no further. One far the other way comes back."""
    objective, _ = _objective(given)
    mask = torch.ones(1, 3, dtype=torch.bool)
    for advantage, ratio in product((1.0, -1.0), (2.0, 0.5)):
        gradients = _loss_gradient(objective, torch.full((1, 3), ratio).log(), torch.full((1, 3), advantage), mask)
        push = float(-gradients.mean() * advantage)  # positive where the ratio moves as its advantage wants
        where = f"at ratio {ratio} and advantage {advantage:+g}"
        if (ratio > 1) == (advantage > 0):
            require(push <= TOLERANCE, f"{where}, the loss still pushes the ratio away from 1")
        else:
            require(push > TOLERANCE, f"{where}, the loss does not pull the ratio back")
    return "ratios of 2 and 0.5 are held where they gain, and pulled back where they lose"


def masking(**given: Any) -> str:
    """Every token inside the mask counts, and nothing outside it does."""
    objective, random = _objective(given)
    log_ratio, advantages, mask = _batch(random)
    gradients = _loss_gradient(objective, torch.zeros_like(log_ratio), mask.float(), mask)
    require((gradients[mask] != 0).all(), "a token inside the mask gets no gradient")
    require((gradients[~mask] == 0).all(), "a token outside the mask gets a gradient")

    def padded(steps: Tensor) -> Tensor:
        return F.pad(steps, (0, 3))

    wide_mask = padded(mask)

    def padded_with_noise(steps: Tensor) -> Tensor:
        return torch.where(wide_mask, padded(steps), torch.randn(wide_mask.shape, generator=random))

    def agree(wide: Tensor, narrow: Tensor) -> bool:
        return torch.allclose(wide[wide_mask], narrow[mask], atol=TOLERANCE)

    narrow = _loss_gradient(objective, log_ratio, advantages, mask, drifted=True)
    wide = _loss_gradient(
        objective, padded_with_noise(log_ratio), padded_with_noise(advantages), wide_mask, drifted=True
    )
    require(agree(wide, narrow), "the loss changes with what lies outside the mask")

    rewards, values = torch.randn(2, *mask.shape, generator=random)
    narrow = _advantages(objective, rewards, values, mask)
    wide = _advantages(objective, padded(rewards), padded(values), wide_mask)
    require(agree(wide, narrow), "the advantages change with the padding's width")
    return "padding of any width and content changes nothing"


def micro_batches(**given: Any) -> str:
    """A reply's gradient is the same in any micro-batch, so that memory settings cannot change the result."""
    objective, random = _objective(given)
    log_ratio, advantages, mask = _batch(random)
    whole = _loss_gradient(objective, log_ratio, advantages, mask, drifted=True)
    for size in (1, 4):
        parts = [
            _loss_gradient(objective, log_ratio[rows], advantages[rows], mask[rows], drifted=True)
            for rows in torch.arange(len(mask)).split(size)
        ]
        require(
            torch.allclose(torch.cat(parts)[mask], whole[mask], atol=TOLERANCE),
            "a reply's gradient depends on its micro-batch. Statistics over replies belong in --advantage",
        )
    return "micro-batches of 1, 4 and 6 replies give the same gradient"
