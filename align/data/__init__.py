"""From files to examples to token ids.

`sources` finds files, `containers` turns them into rows, `recognition` finds the layout, `rows` makes
examples, `renderer` makes ids, and `prepare` runs the whole chain for a command.
"""

from align.data.ledger import Ledger
from align.data.prepare import Comparison, Prompt, comparisons, distinct, prompts, require, split
from align.data.reading import Data, read
from align.data.renderer import Renderer
from align.data.stream import Stream

__all__ = [
    "Comparison",
    "Data",
    "Ledger",
    "Prompt",
    "Renderer",
    "Stream",
    "comparisons",
    "distinct",
    "prompts",
    "read",
    "require",
    "split",
]
