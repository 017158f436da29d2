"""The adapters of earlier runs, as a frozen part of the model under every role.

They are not given to peft, which switches one adapter off to switch another on, and trains whichever is on.
"""

from pathlib import Path
from typing import Any

import torch

from align.lm.weights.adapters import PREFIX, read_adapter
from align.lm.weights.low_rank import add_frozen_update
from align.stored.pretrained import loading
from align.stored.reward_head import HEAD_WEIGHT


@torch.no_grad()
def attach(stock: Any, folder: Path) -> set[str]:
    """Make the adapter in this folder part of the model. Returns the names of the head's weights that came with it."""
    with loading(str(folder)):
        weights = {name.removeprefix(PREFIX): weight.clone() for name, weight in read_adapter(folder).items()}
        heads = {name for name in weights if ".lora_" not in name}
        for name in heads:
            dtype = torch.float32 if name == HEAD_WEIGHT else stock.dtype  # a decoder's head always runs in fp32
            stock.get_parameter(name).data = weights[name].to(dtype)
        for name, down in weights.items():
            if ".lora_A." in name:
                layer = stock.get_submodule(name.partition(".lora_A.")[0])
                up = weights[name.replace(".lora_A.", ".lora_B.")]
                add_frozen_update(layer, down.to(stock.dtype), up.to(stock.dtype))
    return heads
