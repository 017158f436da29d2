"""How a model that cannot take our cache is sampled from."""

import torch

from align.lm.model import Model
from align.lm.probes.trials import TOLERANCE, attempt, token_error, trial_rows
from align.lm.sampling.stock_cache import NoCache, StockCache

ROUNDING = {
    torch.float32: 1e-5,
    torch.bfloat16: 0.05,
    torch.float16: 0.01,
}  # an error that needs no other cause
MOST_GROWTH = 4  # of the error, once rows are padded


def choose_decoding(model: Model) -> None:
    """Take the fastest way in which decoding gives what a whole pass gives."""
    trunk = model.trunk
    first, second, _ = trial_rows(model).tolist()
    first[1] = min(model.pad_id, trunk.shape.vocabulary - 1)  # some models number their positions around this token
    error = attempt(lambda: _cache_error(model, [first, first, second]))
    if isinstance(error, Exception) or not error <= TOLERANCE[trunk.dtype]:
        return
    padded_error = attempt(lambda: _cache_error(model, [first, second[-2:], second[-2:]]))
    most = max(MOST_GROWTH * error, ROUNDING[trunk.dtype])
    bears_padding = not isinstance(padded_error, Exception) and padded_error <= most
    trunk.traits.decoding = "cached" if bears_padding else "cached, by length"


def _cache_error(model: Model, sequences: list[list[int]]) -> float:
    """Read three sequences, add a token to each, drop a row, and add another. Return the error of the results."""
    tokens = trial_rows(model)[:, -2:]
    results = []
    for decoder in (StockCache(model, sequences), NoCache(model, sequences)):
        states = [decoder.prefill(), decoder.decode(tokens[:, :1])]
        decoder.keep([1, 2])
        results.append(torch.cat([*states, decoder.decode(tokens[1:, 1:])]))
    return token_error(model, *results)
