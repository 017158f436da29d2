"""Fitting a run into the memory that there is, by settings that leave its result unchanged, or else refusing it."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from align.errors import UserError
from align.lm.backends import backend_for
from align.options import as_recipe
from align.options.recipes import TAKE_SEVERAL_VALUES, flag, holds_placeholder
from align.options.shared import listed
from align.options.training import Offline, Online
from align.system import processes
from align.system.files import folder_bytes
from align.system.hardware import Hardware, cap_gpu_memory
from align.system.limits import free_disk, host_memory
from align.system.optional import require_bitsandbytes
from align.system.terminal import say
from align.trainers.estimate import GIB, Estimate, Estimator

HEADROOM = 0.9  # the share of the memory that a run is fitted into, if it can be
TOLERANCE = 1.1  # without --max-memory, a run is refused only when it is over by more than the estimate may be
SMALL_BUDGETS = (512, 256, 128)  # tokens in a pass. Below the first, gradient checkpointing costs less time
REMEDIES: tuple[dict[str, Any], ...] = (  # those that change the result least come first
    {"micro_tokens": None},
    {"precision": "bf16"},
    {"lora_rank": 16},
    {"lora_rank": 16, "load_in_4bit": True},
    {"lora_rank": 4, "load_in_4bit": True, "micro_tokens": None},
)


class Planner:
    """Chooses the token budget, gradient checkpointing and the size of sampling's waves."""

    def __init__(self, options: Offline | Online) -> None:
        if options.shard and processes.count() == 1:
            raise UserError("--shard divides a model among processes, and there is one. Start several with torchrun.")
        self.options = options
        self.estimator = Estimator(options)
        if self.estimator.hardware(options).in_4bit:
            require_bitsandbytes()
        self._device_memory = Hardware.of(options).memory()  # now, while nothing of this run is loaded

    @property
    def limit(self) -> float:
        return min(self._device_memory, (self.options.max_memory or math.inf) * GIB)

    def best_fit(self, options: Offline | Online | None = None, limit: float | None = None) -> Estimate:
        """Return the estimate under the fastest settings that fit, or else under the smallest."""
        options = options or self.options
        room = HEADROOM * (limit or self.limit)
        for needed in self._training_settings(options):
            needed = self._with_sampling_that_fits(options, needed, room)
            if sum(needed.held.values()) + max(needed.passes, needed.sampling) <= room:
                break
        return needed

    def _estimate(self, options: Offline | Online, hardware: Hardware) -> Estimate:
        return self.estimator.estimate(options, hardware, processes.count())

    def _training_settings(self, options: Offline | Online) -> Iterator[Estimate]:
        """Yield an estimate for each choice, the fastest first."""
        hardware = self.estimator.hardware(options)
        backend = backend_for(hardware)
        *large, usual = [tokens for tokens in backend.token_budgets if tokens > SMALL_BUDGETS[0]]
        for checkpointing in sorted({hardware.gradient_checkpointing, True}):
            small = SMALL_BUDGETS if checkpointing else SMALL_BUDGETS[:1]
            for tokens in [options.micro_tokens] if options.micro_tokens else [*large, usual, *small]:
                settings = replace(hardware, micro_tokens=tokens, gradient_checkpointing=checkpointing)
                needed = self._estimate(options, settings)
                if options.micro_tokens or tokens <= usual or needed.working <= backend.working_share * needed.total:
                    yield needed

    def _with_sampling_that_fits(self, options: Offline | Online, needed: Estimate, room: float) -> Estimate:
        """Give up the faster copies of weights first, and then sample fewer replies at once."""
        room -= sum(needed.held.values())
        if needed.sampling > room:
            needed = self._estimate(options, replace(needed.hardware, may_prepack=False))
        if needed.sampling > room:
            cache, _ = self.estimator.cache_bytes(options, needed.hardware)
            cache_bytes = max(0.0, cache - (needed.sampling - room))
            needed = self._estimate(options, replace(needed.hardware, cache_bytes=cache_bytes))
        return needed

    def refuse_if_hopeless(self) -> None:
        """Refuse a run that would not fit on the shortest of data, so that none need be read."""
        self.estimator.longest = 1
        if not self._fits(self.options, self.best_fit()):
            self.check()

    def check(self, longest: int | None = None) -> Estimate:
        """Return the best fit for data of up to this many tokens. Raise if even that is too large."""
        self.estimator.longest = longest
        needed = self.best_fit()
        if not self._fits(self.options, needed):
            raise UserError("\n".join([f"{self.options.model} does not fit.", self.describe(needed), *self._advice()]))
        return needed

    def plan(self, longest: int | None = None) -> Hardware:
        """Return the hardware to load the run's models on, and say what was given up to make them fit."""
        needed = self.check(longest)
        if economies := self._economies(needed.hardware):
            say(f"To fit in {self.limit / GIB:.1f} GiB, the run takes {', '.join(economies)}. Its result is the same.")
        cap_gpu_memory(needed.hardware.device, self.limit - needed.held["runtime"] if self.options.max_memory else None)

        def with_fp32(model: str) -> Hardware:
            self.estimator.in_fp32.add(model)
            return self.plan(longest)

        asked = Hardware.of(self.options)  # each model takes its own precision
        return replace(needed.hardware, dtype=asked.dtype, in_4bit=asked.in_4bit, replan=with_fp32)

    def _economies(self, hardware: Hardware) -> list[str]:
        usual = self.best_fit(limit=math.inf).hardware
        economies = []
        if hardware.micro_tokens < usual.micro_tokens:
            economies.append(f"passes of {hardware.micro_tokens:,} tokens")
        if hardware.gradient_checkpointing and not usual.gradient_checkpointing:
            economies.append("gradient checkpointing")
        if hardware.cache_bytes < math.inf:
            cache, row = self.estimator.cache_bytes(self.options, hardware)
            economies.append(f"sampling in waves of {int(cache // row)} or more")
        if not hardware.may_prepack and backend_for(usual).prepacked_bytes(1, 1):
            economies.append("no faster copy of the weights for sampling")
        return economies

    def _room(self) -> tuple[float, float]:
        """Return what there is of the host's memory, and of the disk. What the run has written counts as free."""
        out = self.options.out
        disk = math.inf
        if processes.is_main():
            disk = free_disk(out) + sum(folder_bytes(out / name) for name in ("checkpoints", "model", "adapter"))
        return host_memory() / processes.on_this_machine(), disk

    def _fits(self, options: Offline | Online, needed: Estimate, tolerance: float = TOLERANCE) -> bool:
        host, disk = self._room()
        most = min(tolerance * self._device_memory, (options.max_memory or math.inf) * GIB)
        return needed.total <= most and needed.host <= tolerance * host and needed.disk <= disk

    def describe(self, needed: Estimate) -> str:
        hardware = needed.hardware
        settings = [hardware.precision, *["4 bits"] * hardware.in_4bit]
        heading = f"Memory for each process on {hardware.device}, in {' and '.join(settings)}, "
        heading += f"at {hardware.micro_tokens} tokens a pass"
        heading += " with gradient checkpointing:" if hardware.gradient_checkpointing else ":"
        rows = needed.parts | {"in all": needed.total, "there is": self.limit}
        lines = [heading, *(f"  {name:34}{size / GIB:7.1f} GiB" for name, size in rows.items())]
        host, disk = self._room()
        if needed.host:
            lines.append(f"The host's memory: {needed.host / GIB:.1f} GiB of {host / GIB:.1f}.")
        return "\n".join([*lines, f"The disk: up to {needed.disk / GIB:.1f} GiB of {disk / GIB:.1f} that are free."])

    def _advice(self) -> list[str]:
        """Return a line for each change of options under which the run would fit, and the first as a command."""
        options = self.options
        fitting = {}
        for remedy in REMEDIES:
            changes = {name: value for name, value in remedy.items() if value != getattr(options, name)}
            changed = options.model_copy(update=changes)
            if changes and not (options.shard and changed.load_in_4bit):
                needed = self.best_fit(changed)
                if self._fits(changed, needed, tolerance=1):
                    fitting[" ".join(_words(changes)) or "no --micro-tokens"] = changed, needed.total
        lines = [f"  {words}: {total / GIB:.1f} GiB" for words, (_, total) in fitting.items()]
        hardware = self.best_fit().hardware
        sharded = options.model_copy(update={"shard": True})
        for count in () if hardware.in_4bit else (2, 4, 8, 16):
            if self._fits(sharded, self.estimator.estimate(sharded, hardware, count), tolerance=1):
                lines.append(f"  --shard, on {count} processes that each have this much")
                break
        if not lines:
            return ["No option makes it fit. Take a smaller model, a lower --max-length, or another disk for --out."]
        commands = [_command(changed) for changed, _ in fitting.values()][:1]
        return ["These would fit:", *lines, *(f"For instance:\n  {command}" for command in commands if command)]


def _command(options: Offline | Online) -> str | None:
    """Return the command line for these options, unless some of them exist only in Python."""
    given = {name: value for name, value in as_recipe(options).items() if name in options.model_fields_set}
    is_default = {name for name, value in given.items() if value == type(options).model_fields[name].default}
    typed = {name: value for name, value in given.items() if name not in is_default}
    if any(map(holds_placeholder, typed.values())):
        return None
    return shlex.join(["align", options.command, *_words({k: "none" if v is None else v for k, v in typed.items()})])


def _words(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        elif isinstance(value, dict):
            yield from (flag(name), json.dumps(value))
        elif isinstance(value, list) and name not in TAKE_SEVERAL_VALUES:
            yield from (flag(name), ",".join(map(str, value)))
        elif value is not None:
            yield from (flag(name), *map(str, listed(value)))
