"""Writing trained weights as a folder that stock Transformers loads."""

import copy
from pathlib import Path
from typing import Any

import torch

from align.lm.optimiser import Optimiser
from align.pretrained import quietly


def save(optimiser: Optimiser, folder: Path, pad_token_id: int | None = None) -> None:
    """Save the fp32 masters. A `pad_token_id` beyond the model's vocabulary gets an embedding of zeros."""
    backbone: Any = optimiser.model.backbone
    weights, config = optimiser.backbone_weights(), copy.deepcopy(backbone.config)
    if pad_token_id is not None:
        embedding, text = backbone.get_input_embeddings().weight, config.get_text_config()
        if (extra := pad_token_id + 1 - len(embedding)) > 0:
            name = next(name for name, weight in backbone.named_parameters() if weight is embedding)
            weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, extra))
            text.vocab_size = pad_token_id + 1
        config.pad_token_id = text.pad_token_id = pad_token_id
    with quietly():
        backbone.save_pretrained(folder, state_dict=weights)
    config.architectures, config.dtype = [type(backbone).__name__], torch.float32
    config.save_pretrained(folder)
