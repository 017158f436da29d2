"""The engine: stock Transformers models, run on token ids without padding.

Groups go in and [replies, tokens] tensors come out. How the tokens are laid out, and which process took which, never
leaves this package.
"""

from align.lm.budgets import tight_order
from align.lm.model import Model, Outputs, Trunk, Wanted
from align.lm.optimiser import Optimiser
from align.lm.passes import Update, infer, update
from align.lm.sampling.requests import Key, Request
from align.lm.sampling.sampler import Samples, sample
from align.lm.weights.adapters import scorer_on
from align.lm.weights.loading import critic_from, load_policy, load_scorer, reference_for
from align.lm.weights.saving import save, saved_weights
from align.lm.weights.sharding import place

__all__ = [
    "Key",
    "Model",
    "Optimiser",
    "Outputs",
    "Request",
    "Samples",
    "Trunk",
    "Update",
    "Wanted",
    "critic_from",
    "infer",
    "load_policy",
    "load_scorer",
    "place",
    "reference_for",
    "sample",
    "save",
    "saved_weights",
    "scorer_on",
    "tight_order",
    "update",
]
