"""The token budget: cutting groups into micro-batches, and halving it when memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from align.errors import OverBudget, is_out_of_memory
from align.lm.model import Model
from align.records import Group
from align.system import processes
from align.system.prefixes import shared_length
from align.system.terminal import say

ACTIVATIONS = 24  # roughly, the numbers that a token keeps for the backward pass, for each layer and hidden unit
KEY_COST = 2 / ACTIVATIONS  # in tokens: each segment keeps its own copy of the keys and values that it sees
CACHE_TOKENS, CACHE_BYTES = 32, 2**21  # the most that a sampler's cache holds, for each token of the budget
FEWEST_TOKENS = 16  # below this, the budget is not what fills the memory

Result = TypeVar("Result")


def logit_cost(config: Any) -> float:
    """What a row of logits weighs, in tokens."""
    return config.vocab_size / (ACTIVATIONS * config.num_hidden_layers * config.hidden_size)


def cache_size(config: Any, micro_tokens: int, number_bytes: int) -> tuple[int, int]:
    """The tokens that a sampler's cache may hold, and the bytes of each."""
    heads = getattr(config, "num_attention_heads", None) or 1
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    each = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * size * number_bytes
    return int(micro_tokens * min(CACHE_TOKENS, CACHE_BYTES / each)), each


def micro_batches(
    model: Model, groups: Sequence[Group], keeps_logits: bool = False, whole_groups: bool = False, start: int = 0
) -> Iterator[tuple[list[Group], slice]]:
    """Runs of groups, in order, each with its rows, counted from `start`. One too large for the budget goes alone."""
    logits = logit_cost(model.config) if keeps_logits else 0.0
    batch: list[Group] = []
    rows = width = 0
    opening = _opening(groups)
    packed_cost = float(opening)
    for group in groups:
        for piece in [group] if whole_groups else _pieces(group, model.micro_tokens, 1 + logits):
            lengths, cost = _lengths(piece), _packed_cost(piece, opening, logits)
            longest = len(piece.prompt) + max(lengths)
            padded_cost = (rows + len(lengths)) * max(width, longest) * (1 + logits)
            if batch and (padded_cost if model.windows is None else packed_cost + cost) > model.micro_tokens:
                yield batch, slice(start, start + rows)
                batch, start, rows, width, packed_cost = [], start + rows, 0, 0, opening
            batch.append(piece)
            rows, width, packed_cost = rows + len(lengths), max(width, longest), packed_cost + cost
    if batch:
        yield batch, slice(start, start + rows)


def tight_order(model: Model, groups: Sequence[Group], keeps_logits: bool) -> list[int]:
    """An order in which they take few micro-batches: from the largest down, each goes to the first that has room."""
    logits, opening = logit_cost(model.config) if keeps_logits else 0.0, _opening(groups)
    costs = [_packed_cost(group, opening, logits) for group in groups]
    order = sorted(range(len(groups)), key=lambda index: -costs[index])
    if model.windows is None:  # padding is least among neighbours in size
        return order
    budget = min(processes.gather(model.micro_tokens)) - opening  # every process must find the same order
    room, chosen = np.full(len(groups), float(budget)), {}
    for index in order:
        chosen[index] = first = int((room >= min(costs[index], budget)).argmax())
        room[first] -= costs[index]
    return sorted(order, key=chosen.__getitem__)


def _opening(groups: Sequence[Group]) -> int:
    """The tokens that every prompt starts with, which are laid out once a pass."""
    return shared_length([list(group.prompt) for group in groups]) if groups else 0


def _lengths(group: Group) -> list[int]:
    return [len(reply.ids) for reply in group.replies] or [0]


def _packed_cost(group: Group, opening: int, logits: float) -> float:
    lengths = _lengths(group)
    return len(group.prompt) - opening * max(0, 1 - KEY_COST * (1 + len(lengths))) + sum(lengths) * (1 + logits)


def _pieces(group: Group, budget: int, token_cost: float) -> Iterator[Group]:
    """The group, cut between replies where it is over the budget."""
    first, cost = 0, float(len(group.prompt))
    for index, reply in enumerate(group.replies):
        cost += len(reply.ids) * token_cost
        if cost > budget and index > first:
            yield replace(group, replies=group.replies[first:index])
            first, cost = index, len(group.prompt) + len(reply.ids) * token_cost
    yield replace(group, replies=group.replies[first:]) if first else group


def within_memory(model: Model, work: Callable[[], Result], undo: Callable[[], None] = lambda: None) -> Result:
    """Do it again on half the budget until it fits. Shards cannot: the other processes are in mid-pass."""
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
