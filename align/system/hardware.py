"""Where models run, in what precision, and how many tokens at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from align.errors import UserError
from align.system import processes
from align.system.limits import host_memory
from align.system.torch_private import cpu_has_fast_bf16

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_capped: set[torch.device] = set()


class HardwareOptions(Protocol):
    """The options that say where and how to run."""

    @property
    def device(self) -> str: ...
    @property
    def precision(self) -> str: ...
    @property
    def micro_tokens(self) -> int | None: ...
    @property
    def cuda_graphs(self) -> bool: ...
    @property
    def load_in_4bit(self) -> bool: ...


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    micro_tokens: int
    shard: bool = False  # weights are divided among the processes
    cuda_graphs: bool = False
    auto_precision: bool = False  # a model that 16 bits would spoil takes fp32
    in_4bit: bool = False  # the layers' frozen matrices are quantised
    gradient_checkpointing: bool = False
    cache_bytes: float = math.inf  # the most that a sampler's cache may take, if that is less than usual
    may_prepack: bool = True  # sampling may keep faster copies of weights
    replan: Callable[[str], "Hardware"] | None = field(default=None, compare=False)  # for a run with that model in fp32

    @classmethod
    def of(cls, options: HardwareOptions) -> "Hardware":
        device = pick_device(options.device)
        if processes.count() > 1:
            if device.index is not None:
                raise UserError(f"--device {device} would put every process on one GPU. Use --device cuda.")
            device = processes.join().device if device.type == "cuda" else device
        is_auto = options.precision == "auto"
        return cls(
            device,
            _fastest_dtype(device) if is_auto else PRECISIONS[options.precision],
            options.micro_tokens or (1024 if device.type == "cpu" else 4096),
            cuda_graphs=options.cuda_graphs,
            auto_precision=is_auto,
            in_4bit=options.load_in_4bit,
        )

    @property
    def precision(self) -> str:
        return next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)

    def in_fp32_for(self, model: str) -> "Hardware":
        """Return what a model runs on once it is found to need fp32. Raises if the run then no longer fits."""
        return replace(self if self.replan is None else self.replan(model), dtype=torch.float32)

    def memory(self) -> int:
        """Return the bytes that a run may use: what is free on a GPU, or this process's share of a machine's."""
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return host_memory() // processes.on_this_machine()


def cap_gpu_memory(device: torch.device, most: float | None) -> None:
    """Hold torch's allocator, which keeps all that it has ever used, to so many bytes. None lifts an earlier cap."""
    if device.type == "cuda" and most is not None:
        torch.cuda.set_per_process_memory_fraction(most / torch.cuda.mem_get_info(device)[1], device.index)
        _capped.add(device)
    elif device in _capped:
        torch.cuda.set_per_process_memory_fraction(1.0, device.index)
        _capped.remove(device)


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Use this many threads within the block."""
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Use deterministic kernels within the block, or on a GPU a resumed run would drift from an unbroken one."""
    if device.type != "cuda":
        yield
        return
    settings: Any = torch.utils.deterministic
    mode, filling = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = filling


def pick_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    known = ["cpu", "cuda", *(f"cuda:{index}" for index in range(gpus))] if gpus else ["cpu"]
    name = name.lower()
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    if name not in known:
        raise UserError(f"--device {name} is not here. This machine has: {', '.join(known)}.")
    return torch.device(name)


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """Take 16 bits only where there are instructions for them. Without, they run at a tenth of fp32's speed or less."""
    if device.type != "cuda":
        return torch.bfloat16 if cpu_has_fast_bf16() else torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores else torch.float32
