"""LoRA (Hu et al. 2021) through peft. Each role that trains has an adapter of its own, on one frozen trunk."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from align.errors import UserError
from align.lm.model import Model, Trunk
from align.lm.weights.lineage import adapter_folder, is_adapter_on
from align.lm.weights.low_rank import ALPHA, round_once
from align.stored.pretrained import Pretrained, loading
from align.system.files import share_weights_like

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every name in peft's files


def add_adapter(trunk: Trunk, name: str, rank: int) -> None:
    """On every linear layer below the head. It starts as no change."""
    import peft
    from peft.tuners.lora import LoraLayer

    stock = trunk.stock
    known = getattr(stock, "peft_config", {})
    if known:
        targets = next(iter(known.values())).target_modules
    else:
        inside = stock.base_model.named_modules()
        linear = {path for path, module in inside if isinstance(module, nn.Linear | Conv1D) and "pooler" not in path}
        targets = {".".join(part for part in path.split(".")[-2:] if not part.isdecimal()) for path in linear}
    with warnings.catch_warnings(action="ignore"):  # of Conv1D's transposed weights, and of a second adapter
        try:
            peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=ALPHA, target_modules=targets), stock, name)
        except ValueError as error:
            raise UserError(f"{trunk.pretrained.name} cannot take --lora-rank: {error}") from error
    trunk.adapted = [module for module in stock.eval().modules() if isinstance(module, LoraLayer)]
    if trunk.dtype != torch.float32:
        for layer in trunk.adapted:
            round_once(layer)
    trunk.activate(name)


def adapter_weights(trunk: Trunk, name: str) -> dict[str, Tensor]:
    """By their names in peft's files."""
    return {
        _filed(path, name): weight
        for path, weight in trunk.stock.named_parameters()
        if ".lora_" in path and f".{name}." in path.partition(".lora_")[2]
    }


def _filed(path: str, adapter: str) -> str:
    return PREFIX + path.replace(f".{adapter}.weight", ".weight")


@torch.no_grad()
def copy_adapter(trunk: Trunk, name: str, weights: Mapping[str, Tensor]) -> None:
    """Add an adapter that starts as these weights."""
    add_adapter(trunk, name, next(len(weight) for path, weight in weights.items() if ".lora_A." in path))
    for path, weight in adapter_weights(trunk, name).items():
        weight.copy_(weights[path])


def scorer_on(trunk: Trunk, pretrained: Pretrained) -> Model | None:
    """A reward model as an adapter on this trunk, if it is one."""
    if not (pretrained.is_classifier and is_adapter_on(pretrained, trunk.pretrained)):
        return None
    folder, name = adapter_folder(pretrained), f"reward{len(trunk.stock.peft_config)}"
    with loading(str(folder)):
        weights = safetensors.torch.load_file(folder / WEIGHTS)
    if (score := weights.get(f"{PREFIX}score.weight")) is None:
        return None
    copy_adapter(trunk, name, weights)
    head = nn.Linear(score.shape[1], 1, bias=False, device=trunk.device).requires_grad_(False)
    head.weight.copy_(score)
    return Model(trunk, head, name)


def save_adapter(model: Model, masters: Mapping[str, Tensor], folder: Path) -> None:
    """As peft loads it. A scorer's head goes with it."""
    import peft

    assert model.adapter is not None
    paths = [name.removeprefix("backbone.") for name in masters]
    heads = sorted(
        {"pooler" if ".pooler." in path else path.partition(".")[0] for path in paths if ".lora_" not in path}
    )
    config = model.backbone.peft_config[model.adapter]
    peft.LoraConfig(
        r=config.r,
        lora_alpha=ALPHA,
        target_modules=sorted(config.target_modules),
        fan_in_fan_out=config.fan_in_fan_out,
        modules_to_save=heads or None,
        task_type="SEQ_CLS" if heads else "CAUSAL_LM",
        base_model_name_or_path=model.trunk.pretrained.source,
    ).save_pretrained(str(folder))
    weights = {_filed(path, model.adapter): master.cpu() for path, master in zip(paths, masters.values(), strict=True)}
    safetensors.torch.save_file(weights, folder / WEIGHTS)
    share_weights_like(folder / "adapter_config.json")


@torch.no_grad()
def merge(masters: Mapping[str, Tensor], stock: Any) -> None:
    """Into an fp32 copy of the starting model. In bf16, small updates would round away."""
    for name, master in masters.items():
        path = name.removeprefix("backbone.")
        if ".lora_" not in path:
            stock.get_parameter(path).copy_(master)
        elif ".lora_A." in path:
            layer = stock.get_submodule(path.partition(".lora_A.")[0])
            merge_update(layer, master, masters[name.replace(".lora_A.", ".lora_B.")])


def merge_update(layer: Any, down: Tensor, up: Tensor) -> None:
    """Add the product of an adapter's two factors to an fp32 layer on the CPU."""
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    weight.addmm_(up.cpu().float(), down.cpu().float(), alpha=ALPHA / len(down))
