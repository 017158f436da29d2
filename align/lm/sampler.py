"""Sampling replies from a policy's full distribution, whatever settings its checkpoint ships.

Prompts go in waves under a cache budget. Each is read once for all its replies. The caller supplies the random numbers,
one for each token of each reply, so that a reply does not depend on what it is batched with.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from align.errors import UserError
from align.lm.decoding import Decoding
from align.lm.model import Model
from align.pretrained import quietly
from align.records import Group, Ids, Reply

CACHE_TOKENS, CACHE_BYTES = 32, 2**21  # the most that a wave's cache holds, for each token of the micro-batch budget
WAVE_ROWS = 512  # each row also has a vocabulary's worth of logits
KEEP_RUNNING = 0.75  # finished rows are dropped from the cache once no more than this share runs on


@dataclass(frozen=True)
class Samples:
    groups: list[Group]
    logp: Tensor  # [replies, tokens]: as the sampler saw them, and zero after a reply's end


class _Draws:
    """One wave's replies as they grow."""

    def __init__(self, uniforms: Tensor, stop: Callable[[Ids], bool], greedy: bool) -> None:
        self.uniforms, self.stop, self.greedy = uniforms, stop, greedy
        self.ids: list[list[int]] = [[] for _ in uniforms]
        self.ended = [False] * len(uniforms)
        self.logp = torch.zeros_like(uniforms)
        self.step = 0

    def draw(self, logits: Tensor, rows: list[int]) -> Tensor:
        """The next token of each of these rows, by inverting the cumulative distribution."""
        probabilities = logits.softmax(-1)
        if self.greedy:
            tokens = logits.argmax(-1, keepdim=True)
        else:
            cumulative = probabilities.cumsum(-1)
            point = (1 - self.uniforms[rows, self.step, None]) * cumulative[:, -1:]  # above 0, so p = 0 is never drawn
            tokens = torch.searchsorted(cumulative, point).clamp_(max=logits.shape[1] - 1)
        self.logp[rows, self.step] = probabilities.gather(1, tokens)[:, 0].log()
        for row, token in zip(rows, tokens[:, 0].tolist(), strict=True):
            if not self.ended[row]:
                self.ids[row].append(token)
                self.ended[row] = self.stop(self.ids[row])
        self.step += 1
        return tokens

    @property
    def finished(self) -> bool:
        return self.step == self.uniforms.shape[1] or all(self.ended)


@torch.no_grad()
def sample(model: Model, prompts: Sequence[Ids], uniforms: Tensor, stop: Callable[[Ids], bool]) -> Samples:
    """`uniforms` is [prompts, replies, most new tokens], in [0, 1). `stop` says whether a reply's ids have ended it."""
    _, group_size, new_tokens = uniforms.shape
    uniforms = uniforms.flatten(0, 1).to(model.device)
    replies: dict[int, Reply] = {}
    logp = torch.zeros_like(uniforms)
    for wave in _waves(
        [len(prompt) + new_tokens for prompt in prompts for _ in range(group_size)], _cache_tokens(model)
    ):
        draws = _Draws(uniforms[wave], stop, greedy=model.temperature == 0)
        (_padded if model.windows is None else _packed)(model, [prompts[row // group_size] for row in wave], draws)
        replies |= {row: Reply(ids, ended) for row, ids, ended in zip(wave, draws.ids, draws.ended, strict=True)}
        logp[wave] = draws.logp
    lengths = torch.tensor([len(replies[row].ids) for row in range(len(logp))], device=model.device)
    logp = logp.masked_fill(torch.arange(new_tokens, device=model.device) >= lengths[:, None], 0.0)
    if not logp.isfinite().all():
        raise UserError("The model gives probabilities that are not finite. Its weights are broken.")
    groups = [
        Group(prompt, tuple(replies[index * group_size + reply] for reply in range(group_size)))
        for index, prompt in enumerate(prompts)
    ]
    return Samples(groups, logp[:, : int(lengths.max())])


def _cache_tokens(model: Model) -> int:
    config = model.config
    heads = getattr(config, "num_attention_heads", None) or 1
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    numbers = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * size
    return int(model.micro_tokens * min(CACHE_TOKENS, CACHE_BYTES / (numbers * model.backbone.dtype.itemsize)))


def _waves(sizes: list[int], budget: int) -> Iterator[list[int]]:
    """Rows of like size together, longest first."""
    order, start = sorted(range(len(sizes)), key=lambda row: -sizes[row]), 0
    while start < len(order):
        count = min(max(1, budget // sizes[order[start]]), WAVE_ROWS)
        yield order[start : start + count]
        start += count


def _packed(model: Model, prompts: list[Ids], draws: _Draws) -> None:
    decoding, output = Decoding(model, prompts, draws.uniforms.shape[1]), model.output_layer()
    rows, states = list(range(len(prompts))), decoding.read_prompts()
    while True:
        tokens = draws.draw(output.finish(output.project(states))[0], rows)
        if draws.finished:
            return
        running = [place for place, row in enumerate(rows) if not draws.ended[row]]
        if len(running) <= KEEP_RUNNING * len(rows):
            decoding.keep(running)
            rows, tokens = [rows[place] for place in running], tokens[running]
        states = decoding.read(tokens)


def _padded(model: Model, prompts: list[Ids], draws: _Draws) -> None:
    """Stock `generate` runs the model and whatever cache it has, and is left no choice but the tokens that we draw."""
    width, rows, output = max(map(len, prompts)), list(range(len(prompts))), model.output_layer()
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)

    def force(_: Tensor, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, draws.draw(output.finish(logits)[0], rows), 1.0)

    def finished(*_: Any, **__: Any) -> Tensor:
        return torch.full((len(rows),), draws.finished, device=model.device)

    shipped = model.backbone.generation_config
    model.backbone.generation_config = transformers.GenerationConfig(max_new_tokens=draws.uniforms.shape[1])
    try:
        with quietly():
            model.backbone.generate(ids, attention_mask=mask, logits_processor=[force], stopping_criteria=[finished])
    finally:
        model.backbone.generation_config = shipped
