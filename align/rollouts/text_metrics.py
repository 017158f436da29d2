"""Measures of replies that a reward can miss."""

import statistics
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from align.records import Response

OVERLAP = 0.1
RIDGE = 0.01  # keeps the fit finite when length decides every match


def _runs_of(text: str, size: int) -> list[tuple[str, ...]]:
    words = text.lower().split()
    return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]


def repetition(texts: Sequence[str]) -> float:
    """The share of a reply's runs of three words that it has used before, averaged over replies."""
    runs = [_runs_of(text, 3) for text in texts]
    return statistics.fmean(1 - len(set(each)) / len(each) if each else 0.0 for each in runs)


def diversity(texts: Sequence[str]) -> float:
    """The share of distinct ones among all the replies' pairs of words."""
    pairs = [pair for text in texts for pair in _runs_of(text, 2)]
    return len(set(pairs)) / len(pairs) if pairs else 0.0


def length_controlled(wins: Tensor, longer_by: Tensor) -> float | None:
    """The win rate where the two replies are equally long, by a logistic fit of wins on the difference in length.

    None where one model's replies are nearly always the longer, since the fit would have nothing to go on.
    """
    if min((longer_by >= 0).double().mean(), (longer_by <= 0).double().mean()) < OVERLAP:
        return None
    if not longer_by.any():
        return float(wins.mean())
    features = torch.stack([torch.ones_like(longer_by), (longer_by / longer_by.square().mean().sqrt()).tanh()], 1)
    weights = torch.zeros(2, dtype=features.dtype)
    for _ in range(50):  # Newton's method
        chance = (features @ weights).sigmoid()
        curvature = features.T @ (features * (chance * (1 - chance))[:, None]) + RIDGE * torch.eye(2)
        weights = weights + torch.linalg.solve(curvature, features.T @ (wins - chance) - RIDGE * weights).clamp(-1, 1)
    return float(weights[0].sigmoid())


def length_correlation(responses: Sequence[Response], scores: Sequence[float]) -> float | None:
    """The strongest correlation of the scores with length, in tokens, words or characters. None if nothing varies."""
    sizes = [(len(r.tokens), len(str(r.reply).split()), len(r.reply)) for r in responses]
    correlations = []
    for measure in zip(*sizes, strict=True):
        with suppress(statistics.StatisticsError):  # one of the two is constant
            correlations.append(statistics.correlation(measure, scores))
    return max(correlations, key=abs, default=None) if len(set(scores)) > 1 else None
