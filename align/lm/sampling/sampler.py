"""Sampling replies from a policy's full distribution, whatever generation settings its checkpoint ships.

Requests go in waves, under a budget for the cache. A prompt is read once for all the neighbours that share it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from align.errors import UserError
from align.lm.budgets import cache_size, within_memory
from align.lm.logprobs import OutputLayer
from align.lm.model import Model
from align.lm.sampling.cache import KVCache
from align.lm.sampling.requests import Request, Row, rows_for
from align.lm.sampling.stock_cache import NoCache, StockCache
from align.lm.sampling.turns import Turn
from align.lm.weights.sharding import gathered
from align.records import Reply
from align.system import processes

MOST_ROWS = 512  # in a wave, since each row also has a vocabulary's worth of logits
PREFILL_BUDGETS = 4  # the token budgets that a padded prefill may read at once. It keeps no activations
DROP_AT = 0.75  # finished rows are dropped from the cache once no more than this share of its rows is needed


@dataclass(frozen=True)
class Samples:
    replies: list[Reply]  # one for each request
    logp: Tensor  # [replies, tokens]: as the sampler saw them, and zero where the model wrote nothing


@torch.no_grad()
def sample(model: Model, requests: Sequence[Request]) -> Samples:
    """Sample a reply for each request. Each process takes its share of the prompts, and all get every reply."""
    by_prompt = [list(same) for _, same in groupby(requests, key=lambda request: request.key.prompt)]
    own = by_prompt[processes.share([len(same) for same in by_prompt])]
    rows = rows_for([request for same in own for request in same])
    with gathered(model.trunk):
        within_memory(model, lambda: model.trunk(partial(_sample_rows, model, rows), model.adapter))
    results = [result for share in processes.gather([(row.reply(), row.logp) for row in rows]) for result in share]

    logp = np.zeros((len(results), max(len(reply.ids) for reply, _ in results)), dtype=np.float32)
    for padded, (_, own_logp) in zip(logp, results, strict=True):
        padded[: len(own_logp)] = own_logp
    if not np.isfinite(logp).all():
        raise UserError("The model gives probabilities that are not finite. Its weights are broken.")
    return Samples([reply for reply, _ in results], torch.from_numpy(logp).to(model.device))


def _sample_rows(model: Model, rows: list[Row]) -> None:
    """Finish every row. If memory runs out and this is called again, the turns that have ended are kept."""
    alike: dict[tuple[float, int], list[Row]] = {}
    for row in rows:
        if row.resume():
            alike.setdefault((row.request.temperature, row.request.max_new_tokens), []).append(row)
    budget, token_bytes = cache_size(model.trunk.shape, model.micro_tokens, model.trunk.hardware)
    sample_wave = _sample_with_cache if model.takes_our_cache else _sample_padded
    with model.backend.sampling(model.trunk.body):
        for (temperature, _), same in alike.items():
            output = model.output_layer(temperature)
            output.prepack()
            for wave in _waves(same, budget, model.trunk.shape.state_bytes // token_bytes):
                sample_wave(model, output, wave)


def _waves(rows: list[Row], budget: int, state: int) -> Iterator[list[Row]]:
    """Put rows of like length together, the longest first, in waves of at most `budget` tokens.

    A recurrent `state` is counted as that many more tokens in each row.
    """
    rows = sorted(rows, key=lambda row: -row.request.length_limit)
    start = 0
    while start < len(rows):
        count = min(max(1, budget // (rows[start].request.length_limit + state)), MOST_ROWS)
        yield rows[start : start + count]
        start += count


@torch.inference_mode()
def _sample_with_cache(model: Model, output: OutputLayer, rows: list[Row]) -> None:
    """Decode turn after turn. A paused row stays in the cache while the others go on."""
    max_length = max(row.request.length_limit for row in rows)
    turn = Turn(rows, model.device, model.backend.steps_between_reads)
    cache = KVCache(model, [row.sequence for row in rows], turn.most_steps, max_length)
    states = cache.prefill()
    while True:
        _decode_turn(cache, output, turn, states)
        cached = [turn.rows[number] for number in turn.batch]
        known = [len(row.request.prompt) + len(row.ids) - 1 for row in cached]  # a turn's last token may be unread
        resumed = [index for index, row in enumerate(cached) if row.resume()]
        if not resumed:
            return
        turn = Turn([cached[index] for index in resumed], model.device, model.backend.steps_between_reads)
        earlier, cache = cache, KVCache(model, [row.sequence for row in turn.rows], turn.most_steps, max_length)
        states = cache.continue_from(earlier, resumed, [known[index] for index in resumed])


def _decode_turn(cache: KVCache | StockCache | NoCache, output: OutputLayer, turn: Turn, states: Tensor) -> None:
    try:
        while True:
            tokens = turn.draw(output.logits(states))
            if not turn.running:
                return
            needed = [index for index, number in enumerate(turn.batch) if not turn.rows[number].is_over]
            if len(needed) <= DROP_AT * len(turn.batch):
                cache.keep(needed)
                turn.keep([turn.batch[index] for index in needed])
                tokens = tokens[needed]
            states = cache.decode(tokens)
    finally:
        cache.end_decoding()


def _sample_padded(model: Model, output: OutputLayer, rows: list[Row]) -> None:
    """For models that need a cache of their own kind. Each turn reads its whole sequence again."""
    while rows:
        for batch in _padded_batches(model, rows):
            kind = NoCache if model.trunk.traits.decoding == "uncached" else StockCache
            cache = kind(model, [row.sequence for row in batch])
            turn = Turn(batch, model.device, model.backend.steps_between_reads)
            with model.unpacked():
                _decode_turn(cache, output, turn, cache.prefill())
        rows = [row for row in rows if row.resume()]


def _padded_batches(model: Model, rows: list[Row]) -> Iterator[list[Row]]:
    """Rows go together only if they have as much room, or one would run on beyond the model's context."""
    alike: dict[tuple[int, int], dict[tuple[int, ...], list[Row]]] = {}
    for row in rows:
        length = len(row.sequence) if model.trunk.traits.decoding == "cached, by length" else 0
        alike.setdefault((row.turn_limit, length), {}).setdefault(tuple(row.sequence), []).append(row)
    for by_sequence in alike.values():
        sequences = sorted(by_sequence, key=len, reverse=True)
        while sequences:
            count = max(1, PREFILL_BUDGETS * model.micro_tokens // len(sequences[0]))
            yield [row for sequence in sequences[:count] for row in by_sequence[sequence]]
            del sequences[:count]
