"""How much memory a run needs, from its models' configs alone, and the token budget that there is room for."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from align.data.prepare import length_limit
from align.errors import UserError
from align.lm.budgets import ACTIVATIONS, cache_size, logit_cost
from align.lm.weights.lineage import is_adapter_on, lineage
from align.options.recipes import flag
from align.options.shared import listed
from align.options.training import Offline, Online
from align.stored.pretrained import Pretrained, loading
from align.system import processes
from align.system.functions import names_a_function
from align.system.hardware import Hardware
from align.system.products import MOST_PREPACKED_BYTES

GIB = 2**30
RUNTIME = {"cpu": 0.6 * GIB, "cuda": 1.0 * GIB}  # Python and torch; or CUDA's context and workspaces
SLACK = 1.3  # what an allocator holds, for each byte that a pass asks for
ERROR = 1.2  # a run is refused only when it is over by more than the estimate may be
BUDGETS = {"cpu": (2560, 2048, 1024), "cuda": (16384, 8192, 4096, 2048, 1024, 512)}
WORKING_SHARE = {"cpu": 1 / 3, "cuda": 1.0}  # of a run's memory. A CPU's is shared, and larger passes gain little
WORKING = "passes, sampling or saving"
REMEDIES: tuple[dict[str, Any], ...] = (
    {"micro_tokens": 256},
    {"gradient_checkpointing": True},
    {"precision": "bf16"},
    {"lora_rank": 16},
    {"lora_rank": 16, "precision": "bf16", "gradient_checkpointing": True, "micro_tokens": 256},
)


@dataclass(frozen=True)
class Shape:
    config: Any
    weights: int
    head: int  # those of them in an output matrix of its own, which a scorer or critic does without
    widths: int  # the inputs and outputs of every linear layer: an adapter has this many weights for each rank
    context: int

    @classmethod
    def of(cls, pretrained: Pretrained) -> "Shape":
        config = pretrained.config.get_text_config()
        with loading(pretrained.name), torch.device("meta"):
            stock = transformers.AutoModel.from_config(pretrained.config, trust_remote_code=pretrained.trusted)
        untied = not (pretrained.is_classifier or getattr(config, "tie_word_embeddings", True))
        widths = sum(sum(m.weight.shape) for m in stock.modules() if isinstance(m, nn.Linear | Conv1D))
        head = untied * config.vocab_size * config.hidden_size
        return cls(config, stock.num_parameters() + head, head, widths, pretrained.context or 2**20)


@dataclass(frozen=True)
class Estimate:
    """Bytes for each process."""

    hardware: Hardware
    parts: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def __str__(self) -> str:
        hardware = self.hardware
        lines = [f"  {name:34}{size / GIB:7.1f} GiB" for name, size in (self.parts | {"in all": self.total}).items()]
        precision = "bf16" if hardware.dtype == torch.bfloat16 else "fp32"
        heading = (
            f"Memory for each process on {hardware.device}, in {precision}, at {hardware.micro_tokens} tokens a pass:"
        )
        return "\n".join([heading, *lines, f"  {'there is':34}{hardware.memory() / GIB:7.1f} GiB"])


class Sizing:
    """A run's models, for estimates under several settings."""

    def __init__(self, options: Offline | Online) -> None:
        self.base = base = Pretrained.find(options.model, options.trust_remote_code)
        self.model = Shape.of(base)
        names = [*listed(options.reward), *listed(options.judge)] if isinstance(options, Online) else []
        found = [Pretrained.find(name, options.trust_remote_code) for name in names if not names_a_function(name)]
        self.judges = [(Shape.of(judge), bool(options.lora_rank) and is_adapter_on(judge, base)) for judge in found]

    def estimate(self, options: Offline | Online, hardware: Hardware, count: int = 1) -> Estimate:
        """With `count` processes."""
        model, size, rank = self.model, hardware.dtype.itemsize, options.lora_rank
        shards, online = count if options.shard else 1, isinstance(options, Online)
        roles, headless = 1 + (options.command == "ppo"), options.command in ("ppo", "reward")
        trained = roles * rank * model.widths if rank else (roles * model.weights - headless * model.head) / shards
        frozen = model.weights * bool(rank or online or options.command == "dpo")
        frozen += sum(judge.weights for judge, adapter in self.judges if not (rank and adapter))
        copies = size * (size < 4 and (shards == 1 or bool(rank)))  # beside the masters
        parts = {
            "trained weights": trained * (4 + copies),
            "gradients and optimiser": trained * 12,
            "frozen weights": frozen * size / shards,
            WORKING: self._working(options, hardware, shards),
            "runtime": RUNTIME[hardware.device.type],
        }
        return Estimate(hardware, parts)

    def _working(self, options: Offline | Online, hardware: Hardware, shards: int) -> float:
        """They take turns, so the largest counts."""
        model, config, size = self.model, self.model.config, hardware.dtype.itemsize
        if isinstance(options, Online):
            length = length_limit(options.max_length, model.context, options.max_new_tokens)
            rows, whole = options.batch_size * options.group_size, length
        else:
            length, sides = length_limit(options.max_length, model.context), 1 + (options.command != "sft")
            rows, whole = options.batch_size * sides, length * (1 + sides) // 2  # a pair shares its prompt
        tokens = min(max(hardware.micro_tokens, whole), rows * length)
        kept = (
            config.num_hidden_layers + ACTIVATIONS
            if options.gradient_checkpointing
            else ACTIVATIONS * config.num_hidden_layers
        )
        numbers = kept * config.hidden_size
        if options.command != "reward":
            numbers = max(numbers, (numbers + config.vocab_size) / (1 + logit_cost(config)))
        matrix = config.vocab_size * config.hidden_size  # its gradient, and under sharding its gathered copy
        passes = SLACK * size * (tokens * numbers + matrix * ((not options.lora_rank) + 2 * (shards > 1)))
        room, each = cache_size(config, hardware.micro_tokens, size)
        sampling = min(room, max(rows, 32) * length) * each + model.weights * size * (shards > 1)
        if hardware.device.type == "cpu":
            sampling += sum(min(size * part, MOST_PREPACKED_BYTES) for part in (model.weights - matrix, matrix))
        merging = (4 + size) * model.weights * bool(options.lora_rank and hardware.device.type == "cpu")
        return max(passes, sampling * isinstance(options, Online), merging)


def estimate(options: Offline | Online, sizing: Sizing | None = None) -> Estimate:
    """Without --micro-tokens, the largest budget that keeps to its share and leaves a tenth of the memory."""
    sizing, count = sizing or Sizing(options), processes.count()
    hardware = replace(Hardware.of(options), shard=options.shard and count > 1)
    hardware = lineage(sizing.base, hardware, trained_whole=not options.lora_rank).hardware
    budgets = (options.micro_tokens,) if options.micro_tokens else BUDGETS[hardware.device.type]
    estimates = [sizing.estimate(options, replace(hardware, micro_tokens=tokens), count) for tokens in budgets]
    share, room = WORKING_SHARE[hardware.device.type], 0.9 * hardware.memory()
    return next((each for each in estimates if each.parts[WORKING] / share <= each.total <= room), estimates[-1])


def plan(options: Offline | Online) -> Hardware:
    """Refuses a run that cannot fit, with the options under which it would."""
    if options.shard and processes.count() == 1:
        raise UserError("--shard divides a model among processes, and there is one. Start several with torchrun.")
    sizing = Sizing(options)
    found = estimate(options, sizing)
    if found.total <= ERROR * (memory := found.hardware.memory()):
        return replace(found.hardware, dtype=Hardware.of(options).dtype)  # each model that needs fp32 takes it itself
    lines = []
    for remedy in REMEDIES:
        if (total := estimate(options.model_copy(update=remedy), sizing).total) <= memory:
            words = " ".join(flag(name) + f" {value}" * (value is not True) for name, value in remedy.items())
            lines.append(f"  {words}: {total / GIB:.1f} GiB")
    for count in (2, 4, 8, 16):
        if sizing.estimate(options.model_copy(update={"shard": True}), found.hardware, count).total <= memory:
            lines.append(f"  --shard, on {count} processes that each have this much")
            break
    advice = ["These would fit:", *lines] if lines else ["No option makes it fit. Take a smaller model."]
    raise UserError("\n".join([f"{options.model} does not fit.", str(found), *advice]))
