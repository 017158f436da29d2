"""Activation functions that have a faster form on some device."""

import numpy as np
from torch import Tensor


def tanh_in_place(x: Tensor) -> Tensor:
    """Apply tanh where no gradient is needed. On a CPU, NumPy's takes a tenth of the time of torch's."""
    if not x.is_cpu:
        return x.tanh_()
    array = x.numpy()
    np.tanh(array, out=array)
    return x
