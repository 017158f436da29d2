"""Sampling replies from a policy's full distribution, whatever settings its checkpoint ships.

Prompts go in waves under a cache budget. Each is read once for all its replies. The caller supplies the random numbers,
one for each token of each reply, so that a reply does not depend on what it is batched with, or on its process.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from align.errors import UserError
from align.lm.backends.kernels import arranged
from align.lm.budgets import cache_size, within_memory
from align.lm.logprobs import OutputLayer
from align.lm.model import Model
from align.lm.sampling.cache import Decoding
from align.lm.weights.sharding import gathered
from align.records import Group, Ids, Reply
from align.stored.pretrained import quietly
from align.system import processes
from align.system.hardware import repeatable

WAVE_ROWS = 512  # each row also has a vocabulary's worth of logits
KEEP_RUNNING = 0.75  # finished rows are dropped from the cache once no more than this share runs on
TOKENS_BETWEEN_LOOKS = {"cpu": 1, "cuda": 16}  # to look at the tokens is to wait for a GPU

Stop = Callable[[Ids], bool]


@dataclass(frozen=True)
class Samples:
    groups: list[Group]
    logp: Tensor  # [replies, tokens]: as the sampler saw them, and zero after a reply's end


class _Draws:
    """One wave's replies as they grow. `rows` are those that are still being decoded."""

    def __init__(self, uniforms: Tensor, stop: Stop, greedy: bool) -> None:
        self.uniforms, self.stop, self.greedy = uniforms, stop, greedy
        self.ids: list[list[int]] = [[] for _ in uniforms]
        self.ended = [False] * len(uniforms)
        self.logp, self._tokens = torch.zeros_like(uniforms), torch.zeros_like(uniforms, dtype=torch.long)
        self.step = self._looked = 0
        self.keep(list(range(len(uniforms))))

    def keep(self, rows: list[int]) -> None:
        self.rows, self._index = rows, torch.tensor(rows, device=self.uniforms.device)

    def draw(self, logits: Tensor) -> Tensor:
        """Each row's next token, by inverting the cumulative distribution."""
        probabilities = logits.softmax(-1)
        if self.greedy:
            tokens = logits.argmax(-1, keepdim=True)
        else:
            with repeatable(logits.device):
                cumulative = probabilities.cumsum(-1)
            point = (1 - self.uniforms[self._index, self.step, None]) * cumulative[:, -1:]  # so p = 0 is never drawn
            tokens = torch.searchsorted(cumulative, point).clamp_(max=logits.shape[1] - 1)
        self.logp[self._index, self.step] = probabilities.gather(1, tokens)[:, 0].log()
        self._tokens[self._index, self.step] = tokens[:, 0]
        self.step += 1
        if self.step - self._looked >= TOKENS_BETWEEN_LOOKS[tokens.device.type] or self.finished:
            self._look()
        return tokens

    def _look(self) -> None:
        for row, tokens in zip(self.rows, self._tokens[self._index, self._looked : self.step].tolist(), strict=True):
            for token in tokens:
                if not self.ended[row]:
                    self.ids[row].append(token)
                    self.ended[row] = self.stop(self.ids[row])
        self._looked = self.step

    @property
    def finished(self) -> bool:
        return self.step == self.uniforms.shape[1] or all(self.ended)


@torch.no_grad()
def sample(model: Model, prompts: Sequence[Ids], uniforms: Tensor, stop: Stop) -> Samples:
    """`uniforms` is [prompts, replies, most new tokens], in [0, 1). `stop` says whether a reply's ids have ended it."""
    _, group_size, new_tokens = uniforms.shape
    own = processes.share([1] * len(prompts))
    rows = [prompt for prompt in prompts[own] for _ in range(group_size)]
    work = partial(_sample, model, rows, uniforms[own].flatten(0, 1).to(model.device), stop)
    with gathered(model.trunk):
        parts = processes.gather(within_memory(model, lambda: model.trunk(work, model.adapter)))
    replies, logp = [reply for part, _ in parts for reply in part], torch.cat([part for _, part in parts])
    lengths = torch.tensor([len(reply.ids) for reply in replies])
    logp = logp.masked_fill(torch.arange(new_tokens) >= lengths[:, None], 0.0)
    if not logp.isfinite().all():
        raise UserError("The model gives probabilities that are not finite. Its weights are broken.")
    groups = [
        Group(prompt, tuple(replies[index * group_size : (index + 1) * group_size]))
        for index, prompt in enumerate(prompts)
    ]
    return Samples(groups, logp[:, : int(lengths.max())].to(model.device))


def _sample(model: Model, prompts: list[Ids], uniforms: Tensor, stop: Stop) -> tuple[list[Reply], Tensor]:
    replies: dict[int, Reply] = {}
    logp = torch.zeros_like(uniforms)
    budget, _ = cache_size(model.config, model.micro_tokens, model.trunk.dtype.itemsize)
    decode, output = _padded if model.windows is None else _packed, model.output_layer().arranged()
    with arranged(model.backbone.base_model):
        for wave in _waves([len(prompt) + uniforms.shape[1] for prompt in prompts], budget):
            draws = _Draws(uniforms[wave], stop, greedy=model.temperature == 0)
            decode(model, output, [prompts[row] for row in wave], draws)
            replies |= {row: Reply(ids, ended) for row, ids, ended in zip(wave, draws.ids, draws.ended, strict=True)}
            logp[wave] = draws.logp
    return [replies[row] for row in range(len(prompts))], logp.cpu()


def _waves(sizes: list[int], budget: int) -> Iterator[list[int]]:
    """Rows of like size together, longest first."""
    order, start = sorted(range(len(sizes)), key=lambda row: -sizes[row]), 0
    while start < len(order):
        count = min(max(1, budget // sizes[order[start]]), WAVE_ROWS)
        yield order[start : start + count]
        start += count


@torch.inference_mode()
def _packed(model: Model, output: OutputLayer, prompts: list[Ids], draws: _Draws) -> None:
    decoding = Decoding(model, prompts, draws.uniforms.shape[1])
    states = decoding.read_prompts()
    while True:
        tokens = draws.draw(output.finish(output.project(states))[0])
        if draws.finished:
            return
        running = [place for place, row in enumerate(draws.rows) if not draws.ended[row]]
        if len(running) <= KEEP_RUNNING * len(draws.rows):
            decoding.keep(running)
            draws.keep([draws.rows[place] for place in running])
            tokens = tokens[running]
        states = decoding.read(tokens)


def _padded(model: Model, output: OutputLayer, prompts: list[Ids], draws: _Draws) -> None:
    """Stock `generate` runs the model and whatever cache it has, and is left no choice but the tokens that we draw."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)

    def force(_: Tensor, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, draws.draw(output.finish(logits)[0]), 1.0)

    def finished(*_: Any, **__: Any) -> Tensor:
        return torch.full((len(prompts),), draws.finished, device=model.device)

    shipped = model.backbone.generation_config
    model.backbone.generation_config = transformers.GenerationConfig(max_new_tokens=draws.uniforms.shape[1])
    try:
        with quietly():
            model.backbone.generate(
                ids, attention_mask=mask, logits_processor=[force], stopping_criteria=[finished], synced_gpus=False
            )
    finally:
        model.backbone.generation_config = shipped
