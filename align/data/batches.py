"""The order in which a trainer takes its data."""

from collections.abc import Sequence

import numpy as np

from align.system.seeds import generator


class BatchSampler:
    """Draws batches, epoch after epoch. A batch follows from the seed and the step alone, so there is nothing to save.

    Item `i` has `sizes[i]` parts, such as a prompt's pairs. They stay together, and the batch size counts parts.
    """

    def __init__(self, sizes: Sequence[int], batch_size: int, seed: int, shuffle: bool) -> None:
        self.sizes = np.array(sizes)
        self.batch_size = batch_size
        self.seed = seed
        self.shuffle = shuffle
        self.parts = int(self.sizes.sum())
        self._epoch = -1

    def batch(self, step: int) -> list[tuple[int, int]]:
        """Return the step's batch, as pairs of an item's index and the index of one of its parts."""
        batch = []
        for position in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, offset = divmod(position, self.parts)
            if epoch != self._epoch:
                self._start_epoch(epoch)
            rank = self._ends.searchsorted(offset, side="right")
            item = int(self._order[rank])
            item_start = self._ends[rank] - self.sizes[item]
            batch.append((item, int(offset - item_start)))
        return batch

    def _start_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._order = np.arange(len(self.sizes))
        if self.shuffle:
            generator(self.seed, "order", epoch).shuffle(self._order)
        self._ends = self.sizes[self._order].cumsum()
