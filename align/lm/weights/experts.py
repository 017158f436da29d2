"""Low-rank updates to a mixture's experts, whose matrices Transformers stacks in one tensor.

peft adds an update to the whole stack before each pass. That keeps a second copy of every expert for the gradient, and
in bf16 rounds a small update away. Here each expert's update runs beside it, on the tokens that are routed to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from align.lm.weights.updates import LowRankUpdate, change_by, product_plus
from align.system.transformers_private import experts_activation, experts_output_norm


def matrices(module: nn.Module) -> list[str]:
    """Return the names of the stacks that a module has behind Transformers' interface for experts, if it has any."""
    if not hasattr(module, "is_transposed"):
        return []
    names = [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    return names if sorted(names) in (["down_proj", "gate_up_proj"], ["down_proj", "up_proj"]) else []


def by_expert(experts: Any, update: LowRankUpdate) -> tuple[Tensor, Tensor]:
    """Return the factors, which peft keeps side by side, as [experts, rank, inputs] and [experts, outputs, rank]."""
    count = len(experts.down_proj)
    return update.down.unflatten(0, (count, -1)), update.up.unflatten(1, (-1, count)).permute(2, 0, 1)


def inputs_by_outputs(experts: Any, stack: Tensor) -> Tensor:
    return stack if experts.is_transposed else stack.mT


def run_updated(
    experts: Any, updates: Sequence[LowRankUpdate], states: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    """Return each token's results from its `chosen` experts, added up in these `shares`."""
    expert_numbers, order = chosen.flatten().sort()
    counts = expert_numbers.bincount(minlength=len(experts.down_proj)).tolist()
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    rows = _project(experts, first, updates, states[order // chosen.shape[-1]].split(counts))
    rows = _project(experts, "down_proj", updates, experts_activation(experts, rows).split(counts))
    rows = experts_output_norm(experts, rows, expert_numbers)
    results = rows[order.argsort()].view(*chosen.shape, -1)
    return (results.float() * shares[..., None]).sum(-2).to(states.dtype)


def _project(experts: Any, matrix: str, updates: Sequence[LowRankUpdate], parts: Sequence[Tensor]) -> Tensor:
    """Multiply each expert's rows by its updated matrix."""
    weights = inputs_by_outputs(experts, getattr(experts, matrix))
    biases = getattr(experts, f"{matrix}_bias") if experts.has_bias else None
    factors = [
        [stack.unbind() for stack in by_expert(experts, update)] for update in updates if update.matrix == matrix
    ]
    results = []
    for number, rows in enumerate(parts):
        if len(rows):
            change = change_by([(downs[number], ups[number]) for downs, ups in factors], rows, weights.shape[2])
            results.append(product_plus(change, rows, weights[number], None if biases is None else biases[number]))
    return torch.cat(results)
