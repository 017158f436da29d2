"""From files to examples to token ids.

`sources` finds files, `containers` turns them into rows, `mapping` and `recognition` find the layout,
`rows` makes examples, `renderer` makes ids, and `prepare` runs the whole chain for a command.
"""

from align.data.held_out import divide, split
from align.data.prepare import (
    Comparison,
    Prompt,
    checksum,
    comparisons,
    distinct,
    prompts,
    require,
)
from align.data.reading import Data, read
from align.data.rendering.renderer import Renderer
from align.data.skipped import SkippedRows
from align.data.stream import Stream

__all__ = [
    "Comparison",
    "Data",
    "Prompt",
    "Renderer",
    "SkippedRows",
    "Stream",
    "checksum",
    "comparisons",
    "distinct",
    "divide",
    "prompts",
    "read",
    "require",
    "split",
]
