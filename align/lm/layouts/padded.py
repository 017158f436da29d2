"""The padded layout, for models that the packed one cannot serve: a row for each reply, padded on the right."""

from collections.abc import Sequence

import torch

from align.records import Group


class Padded:
    """`predictors` and `last` mean what they do in `Packed`, as indices in the flattened rows."""

    def __init__(self, groups: Sequence[Group], pad: int, device: torch.device) -> None:
        rows = [[*group.prompt, *reply.ids] for group in groups for reply in group.replies]
        starts = [len(group.prompt) for group in groups for _ in group.replies]
        width = max(map(len, rows))
        predictors = [
            number * width + column
            for number, (row, start) in enumerate(zip(rows, starts, strict=True))
            for column in range(start - 1, len(row) - 1)
        ]
        columns = torch.arange(width, device=device)
        lengths = torch.tensor([len(row) for row in rows], device=device)
        self.ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=device)
        self.mask = (columns < lengths[:, None]).long()
        self.token_types = self.mask * (columns >= torch.tensor(starts, device=device)[:, None])  # 1 in the reply
        self.predictors = torch.tensor(predictors, dtype=torch.long, device=device)
        self.last = torch.arange(len(rows), device=device) * width + lengths - 1
