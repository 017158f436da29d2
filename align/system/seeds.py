"""Random numbers keyed by what they are for, so that no draw depends on batching or on the draws before it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), len(keys), *keys])


@contextmanager
def seeded_torch(seed: int, device: Any = None) -> Iterator[None]:
    """Seed torch's global generators, which draw new weights, within this block. The caller's state is put back."""
    import torch  # here, so that reading data needs no torch

    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
