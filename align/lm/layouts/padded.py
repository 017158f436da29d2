"""The padded layout, for models that the packed one cannot serve: a row for each reply, padded on the right."""

from collections.abc import Sequence

import torch

from align.records import Group


class Padded:
    """`before` and `last` mean what they do in `Packed`, as places in the flattened rows."""

    def __init__(self, groups: Sequence[Group], pad: int, device: torch.device) -> None:
        rows = [(group.prompt, reply.ids) for group in groups for reply in group.replies]
        sizes = [len(prompt) + len(reply) for prompt, reply in rows]
        width = max(sizes)
        ids = [[*prompt, *reply, *[pad] * (width - size)] for (prompt, reply), size in zip(rows, sizes, strict=True)]
        before = [
            row * width + len(prompt) - 1 + token
            for row, (prompt, reply) in enumerate(rows)
            for token in range(len(reply))
        ]
        lengths = torch.tensor(sizes, device=device)
        self.ids = torch.tensor(ids, device=device)
        self.mask = (torch.arange(width, device=device) < lengths[:, None]).long()
        starts = torch.tensor([len(prompt) for prompt, _ in rows], device=device)
        self.segments = self.mask * (torch.arange(width, device=device) >= starts[:, None])  # 1 in the reply
        self.before = torch.tensor(before, dtype=torch.long, device=device)
        self.last = torch.arange(len(rows), device=device) * width + lengths - 1
