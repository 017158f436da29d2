"""The token budget: cutting groups into micro-batches, and halving it when memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from align.errors import OverBudget, is_out_of_memory
from align.lm.model import Model
from align.lm.shape import ACTIVATIONS, Shape
from align.records import Group
from align.system import processes
from align.system.hardware import Hardware
from align.system.prefixes import shared_length
from align.system.terminal import say

KEY_COST = 2 / ACTIVATIONS  # in tokens: each segment keeps its own copy of the keys and values that it sees
CACHE_TOKENS = 32  # the most that a sampler's cache holds, for each token of the budget
CACHE_BYTES = 2**21  # likewise
FEWEST_TOKENS = 16  # below this, the budget is not what fills the memory

Result = TypeVar("Result")


def logit_cost(shape: Shape) -> float:
    """Return the memory of a row of logits, in units of what one token keeps for the backward pass."""
    return shape.vocabulary / shape.activations


class CacheSize(NamedTuple):
    tokens: int  # the most that a sampler's cache may hold
    token_bytes: int


def cache_size(shape: Shape, micro_tokens: int, hardware: Hardware) -> CacheSize:
    token_bytes = shape.cache_numbers * hardware.dtype.itemsize
    most_bytes = min(micro_tokens * min(CACHE_TOKENS * token_bytes, CACHE_BYTES), hardware.cache_bytes)
    return CacheSize(int(most_bytes // token_bytes), token_bytes)


def micro_batches(
    model: Model, groups: Sequence[Group], keeps_logits: bool = False, whole_groups: bool = False, start: int = 0
) -> Iterator[tuple[list[Group], slice]]:
    """Yield runs of groups that fit the budget, each with its rows counted from `start`. One too large goes alone."""
    logits = logit_cost(model.trunk.shape) if keeps_logits else 0.0
    repeated = _repeated_share(model)
    prefix = _shared_prefix(groups)
    batch: list[Group] = []
    rows = width = tokens = 0
    packed_cost = float(prefix)
    for group in groups:
        for piece in [group] if whole_groups else _pieces(group, model.micro_tokens, 1 + logits, repeated):
            lengths = _reply_lengths(piece)
            piece_tokens = len(lengths) * len(piece.prompt) + sum(lengths)
            piece_cost = _packed_cost(piece, prefix, logits, repeated)
            if model.windows is None:
                padded = (rows + len(lengths)) * max(width, piece.length)
                is_wasteful = padded - tokens - piece_tokens > model.backend.most_padding
                is_full = is_wasteful or padded * (1 + logits) > model.micro_tokens
            else:
                is_full = packed_cost + piece_cost > model.micro_tokens
            if batch and is_full:
                yield batch, slice(start, start + rows)
                start += rows
                batch = []
                rows = width = tokens = 0
                packed_cost = prefix
            batch.append(piece)
            rows += len(lengths)
            width = max(width, piece.length)
            tokens += piece_tokens
            packed_cost += piece_cost
    if batch:
        yield batch, slice(start, start + rows)


def tight_order(model: Model, groups: Sequence[Group], keeps_logits: bool) -> list[int]:
    """Return an order in which the groups take few micro-batches, by first-fit-decreasing bin packing."""
    if model.windows is None:  # padding is least among neighbours in length
        return sorted(range(len(groups)), key=lambda index: -groups[index].length)
    logits = logit_cost(model.trunk.shape) if keeps_logits else 0.0
    prefix = _shared_prefix(groups)
    repeated = _repeated_share(model)
    costs = [_packed_cost(group, prefix, logits, repeated) for group in groups]
    order = sorted(range(len(groups)), key=lambda index: -costs[index])
    budget = min(processes.gather(model.micro_tokens)) - prefix  # every process must find the same order
    room = np.full(len(groups), float(budget))
    bins = {}
    for index in order:
        bins[index] = int((room >= min(costs[index], budget)).argmax())
        room[bins[index]] -= costs[index]
    return sorted(order, key=bins.__getitem__)


def _shared_prefix(groups: Sequence[Group]) -> int:
    """Count the tokens that every prompt starts with, which are laid out once a pass."""
    return shared_length([list(group.prompt) for group in groups]) if groups else 0


def _reply_lengths(group: Group) -> list[int]:
    return [len(reply.ids) for reply in group.replies] or [0]


def _repeated_share(model: Model) -> float:
    """Return the share of a prompt token's activations that are kept again for each of its replies."""
    shape = model.trunk.shape
    return 0.0 if model.trunk.mixers is None else shape.mixer_activations / shape.activations


def _packed_cost(group: Group, prefix: int, logits: float, repeated: float) -> float:
    """Return what a group adds to a packed row, in tokens. Each of its segments still copies the prefix's keys."""
    lengths = _reply_lengths(group)
    saved = prefix * max(0, 1 - repeated - KEY_COST * (1 + len(lengths)))
    return len(group.prompt) * (1 + repeated * (len(lengths) - 1)) - saved + sum(lengths) * (1 + logits)


def _pieces(group: Group, budget: int, token_cost: float, repeated: float) -> Iterator[Group]:
    """Yield the group, cut between replies where it is over the budget."""
    first = 0
    cost = prompt_cost = len(group.prompt) * (1 - repeated)
    for index, reply in enumerate(group.replies):
        reply_cost = len(reply.ids) * token_cost + len(group.prompt) * repeated
        cost += reply_cost
        if cost > budget and index > first:
            yield replace(group, replies=group.replies[first:index])
            first = index
            cost = prompt_cost + reply_cost
    yield replace(group, replies=group.replies[first:]) if first else group


def within_memory(model: Model, work: Callable[[], Result], undo: Callable[[], None] = lambda: None) -> Result:
    """Do the work, again on half the budget if memory runs out. Shards cannot, since the others are in mid-pass."""
    while True:
        try:
            return work()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error) or model.micro_tokens <= FEWEST_TOKENS:
                raise
        model.micro_tokens //= 2
        if model.trunk.sharded:
            raise OverBudget(model.micro_tokens)
        undo()
        say(f"Out of memory. Trying again with --micro-tokens {model.micro_tokens}.")
