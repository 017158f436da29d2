"""The adapters of earlier runs, as a frozen part of the model under every role.

They are not given to peft, which switches one adapter off to switch another on, and trains whichever is on.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from align.lm.weights.adapters import PREFIX, WEIGHTS
from align.lm.weights.low_rank import add_frozen_update
from align.stored.pretrained import loading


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
                add_frozen_update(layer, down.to(stock.dtype), up.to(stock.dtype))
    return heads
