"""From files to examples to token ids.

`files` turns files into rows, `layouts` turns rows into examples, and `rendering` turns examples into token ids.
`reading` runs the first two for a command, and `prepare` the third.
"""

from align.data.batches import BatchSampler
from align.data.held_out import read_splits, split_held_out
from align.data.prepare import (
    Comparison,
    Prompt,
    checksum,
    comparisons,
    distinct_prompts,
    prompts,
    require_rows,
)
from align.data.reading import Data, read
from align.data.rendering.renderer import Renderer
from align.data.skipped import SkippedRows

__all__ = [
    "BatchSampler",
    "Comparison",
    "Data",
    "Prompt",
    "Renderer",
    "SkippedRows",
    "checksum",
    "comparisons",
    "distinct_prompts",
    "prompts",
    "read",
    "read_splits",
    "require_rows",
    "split_held_out",
]
