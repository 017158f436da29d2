"""What the probes share: their tokens, and what counts as the same result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from align.errors import is_out_of_memory
from align.lm.model import Model

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}  # as a share of the result's norm
PROMPT_LENGTH = 3
TRIAL_WINDOW = 3  # tokens: few enough for a probe to reach

Result = TypeVar("Result")


def trial_rows(model: Model) -> Tensor:
    """Return three rows of tokens: one prompt, each time with another reply of its length."""
    vocabulary = model.trunk.shape.vocabulary
    prompt, *replies = torch.randint(vocabulary, (4, PROMPT_LENGTH), generator=torch.Generator().manual_seed(0))
    return torch.stack([torch.cat([prompt, reply]) for reply in replies]).to(model.device)


def stock_pass(module: Callable[..., tuple[Tensor, ...]], rows: Tensor) -> Tensor:
    return module(input_ids=rows, attention_mask=torch.ones_like(rows), use_cache=False)[0]


@contextmanager
def narrow_window(config: Any) -> Iterator[None]:
    """Narrow the config's window, so that a few tokens show whether two ways to run a model apply it alike."""
    window = vars(config).get("sliding_window")
    if not window or "sliding_window" in (getattr(config, "per_layer_attributes", None) or ()):
        yield
        return
    config.sliding_window = TRIAL_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window


def attempt(work: Callable[[], Result]) -> Result | Exception:
    """Return the work's result, or what it raised. An architecture can fail in any way on what it does not expect."""
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error):  # which says nothing of the architecture
            raise
        return error


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12))


def token_error(model: Model, found: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any token's state or, in bf16, the median.

    There, rounding alone can send a token to another expert.
    """
    errors = (
        (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-12)
    ).flatten()
    return float(errors.max() if model.trunk.dtype == torch.float32 else errors.quantile(0.5, interpolation="higher"))
