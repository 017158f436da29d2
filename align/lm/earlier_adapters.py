"""The adapters of earlier runs, as a frozen part of the model under every role.

They are not given to peft, which switches one adapter off to switch another on, and trains whichever is on.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align.lm.adapters import ALPHA, PREFIX, WEIGHTS
from align.pretrained import loading


@torch.no_grad()
def attach(stock: Any, folder: Path) -> set[str]:
    """Make the adapter in this folder part of the model. Returns the names of the head's weights that came with it."""
    with loading(str(folder)):
        weights = safetensors.torch.load_file(folder / WEIGHTS)
        weights = {name.removeprefix(PREFIX): weight.clone() for name, weight in weights.items()}
        heads = {name for name in weights if ".lora_" not in name}
        for name in heads:  # a decoder's is read in fp32
            stock.get_parameter(name).data = weights[name].to(torch.float32 if name == "score.weight" else stock.dtype)
        for name, down in weights.items():
            if ".lora_A." in name:
                layer = stock.get_submodule(name.partition(".lora_A.")[0])
                up = weights[name.replace(".lora_A.", ".lora_B.")]
                _add_update(layer, down.to(stock.dtype), up.to(stock.dtype))
    return heads


def updates(layer: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """The two factors of each earlier adapter's update to this layer."""
    factors = [factor for name, factor in layer.named_buffers(recurse=False) if name.startswith("earlier_")]
    return list(zip(factors[::2], factors[1::2], strict=True))


def _add_update(layer: nn.Module, down: Tensor, up: Tensor) -> None:
    number = len(updates(layer))
    layer.register_buffer(f"earlier_down_{number}", down, persistent=False)
    layer.register_buffer(f"earlier_up_{number}", up, persistent=False)
    if number == 0:
        layer.register_forward_hook(_apply_updates)


def _apply_updates(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The arithmetic is peft's, so that the model gives what it gave in training."""
    for down, up in updates(layer):
        output = output + F.linear(F.linear(inputs[0].to(down.dtype), down), up) * (ALPHA / len(down))
    return output
