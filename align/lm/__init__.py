"""The engine: stock Transformers models, run on token ids without padding.

Groups go in and [replies, tokens] tensors come out. How the tokens are laid out never leaves this package.
"""

from align.lm.loading import load_policy, load_scorer
from align.lm.model import Model, Outputs, Wanted
from align.lm.optimiser import Optimiser
from align.lm.passes import Update, infer, update
from align.lm.sampler import Samples, sample
from align.lm.saving import save

__all__ = [
    "Model",
    "Optimiser",
    "Outputs",
    "Samples",
    "Update",
    "Wanted",
    "infer",
    "load_policy",
    "load_scorer",
    "sample",
    "save",
    "update",
]
