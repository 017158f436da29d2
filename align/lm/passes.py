"""Passes over many groups, in micro-batches under the model's token budget: `infer`, and `update`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

import torch
from torch import Tensor

from align.lm.model import Model, Outputs, Wanted, longest_reply
from align.lm.optimiser import Optimiser
from align.records import Group

ACTIVATIONS = 24  # roughly, the numbers that a token keeps for the backward pass, for each layer and hidden unit


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    outcome: Literal["applied", "not finite", "called off"]


def micro_batches(
    model: Model, groups: Sequence[Group], keeps_logits: bool = False, whole_groups: bool = False
) -> Iterator[tuple[list[Group], slice]]:
    """Runs of groups, in order, each with its rows among all the replies. One too large for the budget goes alone."""
    config = model.config
    logits = config.vocab_size / (ACTIVATIONS * config.num_hidden_layers * config.hidden_size) if keeps_logits else 0.0
    batch: list[Group] = []
    start = rows = width = 0
    packed_cost = 0.0
    for group in groups:
        for piece in [group] if whole_groups else _pieces(group, model.micro_tokens, 1 + logits):
            lengths = [len(reply.ids) for reply in piece.replies] or [0]
            cost, longest = len(piece.prompt) + sum(lengths) * (1 + logits), len(piece.prompt) + max(lengths)
            padded_cost = (rows + len(lengths)) * max(width, longest) * (1 + logits)
            if batch and (padded_cost if model.windows is None else packed_cost + cost) > model.micro_tokens:
                yield batch, slice(start, start + rows)
                batch, start, rows, width, packed_cost = [], start + rows, 0, 0, 0.0
            batch.append(piece)
            rows, width, packed_cost = rows + len(lengths), max(width, longest), packed_cost + cost
    if batch:
        yield batch, slice(start, start + rows)


def _pieces(group: Group, budget: int, token_cost: float) -> Iterator[Group]:
    """The group, cut between replies where it is over the budget."""
    first, cost = 0, float(len(group.prompt))
    for index, reply in enumerate(group.replies):
        cost += len(reply.ids) * token_cost
        if cost > budget and index > first:
            yield replace(group, replies=group.replies[first:index])
            first, cost = index, len(group.prompt) + len(reply.ids) * token_cost
    yield replace(group, replies=group.replies[first:]) if first else group


@torch.no_grad()
def infer(model: Model, groups: Sequence[Group], wanted: Wanted, width: int | None = None) -> Outputs:
    width = width or longest_reply(groups)
    parts = [model(batch, wanted, width) for batch, _ in micro_batches(model, groups)]
    return Outputs(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(Outputs)))


def update(
    optimiser: Optimiser,
    groups: Sequence[Group],
    wanted: Wanted,
    loss: Callable[[Outputs, slice], Tensor],
    count: int | None = None,
    width: int | None = None,
    allowed: Callable[[], bool] = lambda: True,
) -> Update:
    """One optimiser step on the mean loss, whatever the micro-batches.

    `loss` gets a micro-batch's outputs and its rows among all the replies. For scores it returns a value a comparison,
    `count` says how many there are in all, and no group is split. Otherwise it returns a value a token.
    `allowed` is asked once the passes are done, and can call the step off.
    """
    model, comparing = optimiser.model, wanted == "scores"
    if count is None:
        replies = [reply for group in groups for reply in group.replies]
        count = sum(len(reply.ids) if reply.trained is None else sum(reply.trained) for reply in replies)
    total = torch.zeros((), device=model.device)
    for batch, rows in micro_batches(
        model, groups, keeps_logits=model.head is None and not comparing, whole_groups=comparing
    ):
        outputs = model(batch, wanted, width or longest_reply(groups))
        losses = loss(outputs, rows)
        share = (losses if comparing else losses.masked_fill(~outputs.mask, 0.0)).sum() / max(count, 1)
        share.backward()
        total += share.detach()
    if not allowed():
        optimiser.discard()
        return Update(float(total), math.nan, "called off")
    norm, finite = optimiser.step(total)
    return Update(float(total), norm, "applied" if finite else "not finite")
