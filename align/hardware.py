"""Where models run, in what precision, and how many tokens at a time."""

from dataclasses import dataclass

import torch

from align.errors import UserError
from align.options.shared import Engine


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    micro_tokens: int

    @classmethod
    def of(cls, options: Engine) -> "Hardware":
        device = pick_device(options.device)
        bf16 = _fast_bf16(device) if options.precision == "auto" else options.precision == "bf16"
        tokens = options.micro_tokens or (1024 if device.type == "cpu" else 4096)
        return cls(device, torch.bfloat16 if bf16 else torch.float32, tokens)


def pick_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    known = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    name = ("cuda" if gpus else "cpu") if name.lower() == "auto" else name.lower()
    if name not in known:
        raise UserError(f"--device {name} is not here. This machine has: {', '.join(known)}.")
    return torch.device(name)


def _fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, bf16 is emulated at a tenth of fp32's speed or less."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
