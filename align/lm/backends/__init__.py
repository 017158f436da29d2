"""What differs between devices: attention, matrix products, the decoding step, and the sizes that suit each.

A model gets its back end once, at load. `Backend` is plain torch, and the others are tested against it.
"""

from align.lm.backends.cpu import CPUBackend
from align.lm.backends.cuda import CUDABackend
from align.lm.backends.reference import Backend
from align.system.hardware import Hardware

__all__ = ["Backend", "CPUBackend", "CUDABackend", "backend_for"]


def backend_for(hardware: Hardware) -> Backend:
    kind = {"cpu": CPUBackend, "cuda": CUDABackend}.get(hardware.device.type, Backend)
    return kind(hardware)
