"""Passes over many groups: `infer`, and `update`. Each process takes its share, and all get the whole result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from align.lm.budgets import micro_batches, tight_order, within_memory
from align.lm.model import Model, Outputs, Wanted, longest_reply
from align.lm.optimiser import Optimiser
from align.records import Group, Reply
from align.system import processes
from align.system.hardware import repeatable

IDLE = [Group([0], (Reply([0]),))]  # for a process that has nothing left, while others still need its shards

Loss = Callable[[Outputs, Any], Tensor]


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    outcome: Literal["applied", "not finite", "called off"]
    outputs: Outputs  # from before the step, for every reply


@torch.no_grad()
def infer(model: Model, groups: Sequence[Group], wanted: Wanted, width: int | None = None) -> Outputs:
    """Return the outputs for every reply, with no gradient."""
    width = width or longest_reply(groups)
    groups, order = _by_length(model, groups)

    def passes() -> list[Outputs]:
        batches, idle = _own_batches(model, groups)
        parts = [model(batch, wanted, width) for batch, _ in batches]
        for _ in range(idle):
            model(IDLE, wanted)
        return parts

    with repeatable(model.device):
        return _joined(within_memory(model, passes), order, model.device)


def update(
    optimiser: Optimiser,
    groups: Sequence[Group],
    wanted: Wanted,
    loss: Loss,
    comparisons: int | None = None,
    width: int | None = None,
    allowed: Callable[[Outputs], bool] = lambda _: True,
) -> Update:
    """Take one optimiser step on the mean loss, whatever the micro-batches and processes.

    `loss` gets a micro-batch's outputs and an index of its rows among all the replies, and returns a value a token.
    Given the number of `comparisons` in all, it returns a value for each of those, no group is split, and the index is
    a slice.
    `allowed` is asked once the passes are done, and can call the step off.
    """
    model = optimiser.model
    width = width or longest_reply(groups)
    keeps_logits = model.head is None and wanted != "scores"
    count = comparisons or sum(reply.trained_tokens for group in groups for reply in group.replies)
    groups, order = (groups, None) if comparisons else _by_length(model, groups)

    def passes() -> tuple[Tensor, list[Outputs]]:
        total = torch.zeros((), device=model.device)
        parts = []
        batches, idle = _own_batches(model, groups, keeps_logits, whole_groups=bool(comparisons))
        for batch, rows in batches:
            outputs = model(batch, wanted, width)
            losses = loss(outputs, rows if order is None else order[rows])
            if not comparisons:
                losses = losses.masked_fill(~outputs.mask, 0.0)
            share = losses.sum() / max(count, 1)
            optimiser.backward(share)
            total += share.detach()
            parts.append(Outputs(*(tensor.detach() for tensor in vars(outputs).values())))
        for _ in range(idle):
            outputs = model(IDLE, wanted)
            result = next(tensor for tensor in (outputs.logp, outputs.values, outputs.scores) if tensor.requires_grad)
            (result.sum() * 0).backward()
        return total, parts

    while True:
        with repeatable(model.device):
            total, parts = within_memory(model, passes, undo=optimiser.discard)
        total = processes.add_up(total)
        outputs = _joined(parts, order, model.device)
        if not allowed(outputs):
            optimiser.discard()
            return Update(float(total), math.nan, "called off", outputs)
        norm, outcome = optimiser.step(total)
        if outcome != "overflow":
            return Update(float(total), norm, outcome, outputs)


def _by_length(model: Model, groups: Sequence[Group]) -> tuple[Sequence[Group], list[int] | None]:
    """For the padded layout, return a group for each reply, the longest first, and the row that each came from."""
    if model.windows is not None:
        return groups, None
    rows = [Group(group.prompt, (reply,)) for group in groups for reply in group.replies]
    order = tight_order(model, rows, keeps_logits=False)
    return [rows[index] for index in order], order


def _own_batches(
    model: Model, groups: Sequence[Group], keeps_logits: bool = False, whole_groups: bool = False
) -> tuple[list[tuple[list[Group], slice]], int]:
    """Return this process's micro-batches, and the idle passes that it must add to them."""
    own = processes.share([len(group.prompt) + sum(len(reply.ids) for reply in group.replies) for group in groups])
    first = sum(len(group.replies) for group in groups[: own.start])
    batches = list(micro_batches(model, groups[own], keeps_logits, whole_groups, first))
    idle = max(processes.gather(len(batches))) - len(batches) if model.trunk.sharded else 0
    return batches, idle


def _joined(parts: list[Outputs], order: list[int] | None, device: torch.device) -> Outputs:
    """Concatenate the outputs of every process's micro-batches, and undo any sorting."""
    fields = [list(vars(part).values()) for part in parts]
    if processes.count() > 1:
        fields = [part for each in processes.gather([[x.cpu() for x in part] for part in fields]) for part in each]
    joined = [torch.cat(tensors).to(device) for tensors in zip(*fields, strict=True)]
    if order is not None:
        inverse = torch.tensor(order, device=device).argsort()
        joined = [tensor[inverse] if len(tensor) else tensor for tensor in joined]
    return Outputs(*joined)
