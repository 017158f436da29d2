"""The token budget: cutting groups into micro-batches, and halving it when memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from align.errors import OverBudget, is_out_of_memory
from align.lm.model import Model
from align.records import Group
from align.system import processes
from align.system.prefixes import shared_length
from align.system.terminal import say

ACTIVATIONS = 24  # roughly, the numbers that a token keeps for the backward pass, for each layer and hidden unit
KEY_COST = 2 / ACTIVATIONS  # in tokens: each segment keeps its own copy of the keys and values that it sees
CACHE_TOKENS = 32  # the most that a sampler's cache holds, for each token of the budget
CACHE_BYTES = 2**21  # likewise
FEWEST_TOKENS = 16  # below this, the budget is not what fills the memory

Result = TypeVar("Result")


def logit_cost(config: Any) -> float:
    """Return the memory of a row of logits, in units of what one token keeps for the backward pass."""
    return config.vocab_size / (ACTIVATIONS * config.num_hidden_layers * config.hidden_size)


class CacheSize(NamedTuple):
    tokens: int  # the most that a sampler's cache may hold
    token_bytes: int


def cache_size(config: Any, micro_tokens: int, number_bytes: int) -> CacheSize:
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    token_bytes = 2 * config.num_hidden_layers * key_heads * head_size * number_bytes
    return CacheSize(int(micro_tokens * min(CACHE_TOKENS, CACHE_BYTES / token_bytes)), token_bytes)


def micro_batches(
    model: Model, groups: Sequence[Group], keeps_logits: bool = False, whole_groups: bool = False, start: int = 0
) -> Iterator[tuple[list[Group], slice]]:
    """Yield runs of groups that fit the budget, each with its rows counted from `start`. One too large goes alone."""
    logits = logit_cost(model.config) if keeps_logits else 0.0
    prefix = _shared_prefix(groups)
    batch: list[Group] = []
    rows = width = 0
    packed_cost = float(prefix)
    for group in groups:
        for piece in [group] if whole_groups else _pieces(group, model.micro_tokens, 1 + logits):
            piece_rows = len(_reply_lengths(piece))
            piece_cost = _packed_cost(piece, prefix, logits)
            if model.windows is None:
                cost_together = (rows + piece_rows) * max(width, piece.length) * (1 + logits)
            else:
                cost_together = packed_cost + piece_cost
            if batch and cost_together > model.micro_tokens:
                yield batch, slice(start, start + rows)
                start += rows
                batch = []
                rows = width = 0
                packed_cost = prefix
            batch.append(piece)
            rows += piece_rows
            width = max(width, piece.length)
            packed_cost += piece_cost
    if batch:
        yield batch, slice(start, start + rows)


def tight_order(model: Model, groups: Sequence[Group], keeps_logits: bool) -> list[int]:
    """Return an order in which the groups take few micro-batches, by first-fit-decreasing bin packing."""
    logits = logit_cost(model.config) if keeps_logits else 0.0
    prefix = _shared_prefix(groups)
    costs = [_packed_cost(group, prefix, logits) for group in groups]
    order = sorted(range(len(groups)), key=lambda index: -costs[index])
    if model.windows is None:  # padding is least among neighbours in size
        return order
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


def _packed_cost(group: Group, prefix: int, logits: float) -> float:
    """Return what a group adds to a packed row, in tokens. Each of its segments still copies the prefix's keys."""
    lengths = _reply_lengths(group)
    saved = prefix * max(0, 1 - KEY_COST * (1 + len(lengths)))
    return len(group.prompt) - saved + sum(lengths) * (1 + logits)


def _pieces(group: Group, budget: int, token_cost: float) -> Iterator[Group]:
    """Yield the group, cut between replies where it is over the budget."""
    first = 0
    cost = float(len(group.prompt))
    for index, reply in enumerate(group.replies):
        cost += len(reply.ids) * token_cost
        if cost > budget and index > first:
            yield replace(group, replies=group.replies[first:index])
            first = index
            cost = len(group.prompt) + len(reply.ids) * token_cost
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
