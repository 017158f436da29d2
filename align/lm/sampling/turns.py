"""One turn of several rows, drawn a token at a time."""

import numpy as np
import torch
from torch import Tensor

from align.lm.sampling.requests import Row
from align.system.hardware import repeatable


def draw_tokens(logits: Tensor, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return a [rows, 1] token and its log-probability: by the inverse CDF or, without `uniforms`, the likeliest."""
    probabilities = logits.softmax(-1)
    if uniforms is None:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        with repeatable(logits.device):
            cumulative = probabilities.cumsum(-1)
        points = (1 - uniforms[:, None]) * cumulative[:, -1:]  # above 0, so that p = 0 is never drawn
        tokens = torch.searchsorted(cumulative, points).clamp_(max=logits.shape[1] - 1)
    return tokens, probabilities.gather(1, tokens).log()


class Turn:
    """The rows share a temperature and a `max_new_tokens`. `batch` numbers those that the model still runs on.

    Tokens stay on the device, and are read by the host every `steps_between_reads` steps to see which rows stopped.
    """

    def __init__(self, rows: list[Row], device: torch.device, steps_between_reads: int) -> None:
        self.rows = rows
        self.running = set(range(len(rows)))
        self._greedy = rows[0].request.temperature == 0
        self._limits = [row.turn_limit for row in rows]
        self._uniforms = torch.from_numpy(np.stack([row.uniforms() for row in rows])).to(device)
        self._tokens = torch.zeros_like(self._uniforms, dtype=torch.long)
        self._logp = torch.zeros_like(self._uniforms)
        self._ids: list[list[int]] = [[] for _ in rows]
        self._steps = self._steps_read = 0
        self._steps_between_reads = steps_between_reads
        self.most_steps = max(self._limits)
        self.keep(list(range(len(rows))))

    def keep(self, batch: list[int]) -> None:
        self.batch = batch
        self._batch = torch.tensor(batch, device=self._uniforms.device)

    def draw(self, logits: Tensor) -> Tensor:
        """Return the next token of each row in the batch, as [rows, 1]."""
        tokens, logp = draw_tokens(logits, None if self._greedy else self._uniforms[self._batch, self._steps])
        self._tokens[self._batch, self._steps] = tokens[:, 0]
        self._logp[self._batch, self._steps] = logp[:, 0]
        self._steps += 1
        if self._steps - self._steps_read >= self._steps_between_reads or self._steps == self.most_steps:
            self._read_tokens()
        return tokens

    def _read_tokens(self) -> None:
        unread = self._tokens[self._batch, self._steps_read : self._steps].tolist()
        self._steps_read = self._steps
        for number, tokens in zip(self.batch, unread, strict=True):
            row, ids = self.rows[number], self._ids[number]
            for token in tokens:
                if number not in self.running:
                    break
                ids.append(token)
                stopped = row.request.stop(ids)
                if stopped or len(ids) == self._limits[number]:
                    self.running.remove(number)
                    row.end_turn(ids, self._logp[number, : len(ids)].tolist(), stopped)
