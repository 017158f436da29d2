"""The order in which a trainer takes its data."""

from collections.abc import Sequence

import numpy as np

from align.system.seeds import generator


class BatchSampler:
    """Pass after pass over items. A step's batch follows from the seed and the step alone, so there is nothing to save.

    An item has `size` parts, such as a prompt's pairs. They stay together, and a batch counts parts.
    """

    def __init__(self, sizes: Sequence[int], batch_size: int, seed: int, shuffle: bool) -> None:
        self.sizes, self.batch_size, self.seed, self.shuffle = np.array(sizes), batch_size, seed, shuffle
        self.parts = int(self.sizes.sum())
        self._pass = -1

    def batch(self, step: int) -> list[tuple[int, int]]:
        """The step's items, each with the number of one of its parts."""
        batch = []
        for position in range(step * self.batch_size, (step + 1) * self.batch_size):
            current, offset = divmod(position, self.parts)
            if current != self._pass:
                self._pass, self._order = current, np.arange(len(self.sizes))
                if self.shuffle:
                    generator(self.seed, "order", current).shuffle(self._order)
                self._ends = self.sizes[self._order].cumsum()
            place = self._ends.searchsorted(offset, side="right")
            item = int(self._order[place])
            batch.append((item, int(offset - self._ends[place] + self.sizes[item])))
        return batch
