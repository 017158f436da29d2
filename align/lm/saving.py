"""Writing trained weights as a folder that stock Transformers loads."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from align import processes
from align.hardware import release_freed_memory
from align.lm.adapters import merge, record_base, save_adapter
from align.lm.loading import ONE_OUTPUT, load_stock
from align.lm.optimiser import Optimiser
from align.pretrained import quietly


def save(optimiser: Optimiser, folder: Path, pad_token_id: int | None = None) -> None:
    """Save the fp32 masters. An adapter is merged in, and also saved by itself in `adapter/`.

    A `pad_token_id` beyond the model's vocabulary gets an embedding of zeros. Every process must call this.
    """
    model, masters = optimiser.model, optimiser.weights()
    if not processes.is_main():
        return
    stock: Any = model.backbone
    if model.adapter is None:
        master_of = {model.get_parameter(name): master for name, master in masters.items()}
        weights = {name: master_of.get(tensor, tensor) for name, tensor in stock.state_dict(keep_vars=True).items()}
    else:
        release_freed_memory()
        scorer = type(stock).__name__.endswith("ForSequenceClassification")
        kind = transformers.AutoModelForSequenceClassification if scorer else transformers.AutoModelForCausalLM
        stock, _ = load_stock(kind, model.trunk.pretrained, torch.float32, **(ONE_OUTPUT if scorer else {}))
        merge(masters, stock)
        weights = stock.state_dict()
    config = copy.deepcopy(stock.config)
    if pad_token_id is not None:
        embedding, text = stock.get_input_embeddings().weight, config.get_text_config()
        if (extra := pad_token_id + 1 - len(embedding)) > 0:
            name = next(name for name, weight in stock.named_parameters() if weight is embedding)
            weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, extra))
            text.vocab_size = pad_token_id + 1
        config.pad_token_id = text.pad_token_id = pad_token_id
    with quietly():
        stock.save_pretrained(folder, state_dict=weights)
    config.architectures, config.dtype = [type(stock).__name__], torch.float32
    config.save_pretrained(folder)
    if model.adapter is not None:
        save_adapter(model, masters, folder / "adapter")
        record_base(folder / "adapter", model.trunk.pretrained, folder)
