"""Writing trained weights as a folder that stock Transformers loads, and reading them back from it."""

import copy
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from align.errors import UserError
from align.lm.model import Model, Trunk
from align.lm.optimiser import Optimiser
from align.lm.weights.adapters import adapter_weights, save_adapter, trained_updates
from align.lm.weights.lineage import MARK, has_merged_adapter, record_base
from align.lm.weights.loading import ONE_OUTPUT, open_stock, policy_class, scorer_class
from align.lm.weights.low_rank import merge_update, unrounded_frozen_updates
from align.lm.weights.trunk_with_head import TrunkWithHead, saved_model
from align.lm.weights.weight_files import write_weights
from align.options.shared import listed
from align.stored.architecture import language_model_class
from align.stored.load_errors import loading, quietly
from align.stored.peft_adapter import PREFIX, WEIGHTS
from align.stored.pretrained import Pretrained
from align.stored.reward_head import HEAD_FILE, HEAD_MARK, HEAD_WEIGHT, TRUNK_PLACE
from align.system import processes
from align.system.allocator import MappedFiles, release_freed_memory
from align.system.files import share_weights_like
from align.system.shards import whole
from align.system.terminal import say


def save(optimiser: Optimiser, folder: Path, pad_token_id: int | None = None, stop_ids: Collection[int] = ()) -> None:
    """Save the fp32 masters. An adapter is merged in, and also saved by itself in `adapter/`.

    One that was trained on 4-bit weights is right only on those, so it is saved alone, in the folder itself.

    A `pad_token_id` beyond the model's vocabulary gets an embedding of zeros. The saved model stops generating at any
    of `stop_ids`. Every process must call this.
    """
    model = optimiser.model
    stock = model.backbone
    if stock.can_generate():
        _add_stop_ids(stock.generation_config, stop_ids)
    if processes.is_main():
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in model.trunk.processor_files.items():
            (folder / name).write_bytes(content)
    if model.adapter is None:
        _save_model(optimiser, folder, pad_token_id)
    elif model.trunk.hardware.in_4bit:
        _save_adapter_alone(optimiser, folder)
    else:
        _save_merged_and_adapter(optimiser, folder, pad_token_id)


def _save_adapter_alone(optimiser: Optimiser, folder: Path) -> None:
    model = optimiser.model
    if not processes.is_main():
        return
    if model.backbone.can_generate():
        with quietly():
            model.backbone.generation_config.save_pretrained(folder)
    save_adapter(model, optimiser.weights(), folder)
    record_base(folder, model.trunk.pretrained, merged=None)


def _save_merged_and_adapter(optimiser: Optimiser, folder: Path, pad_token_id: int | None) -> None:
    if processes.is_main():
        not_the_models = shutil.ignore_patterns("adapter", "config.json", "*.safetensors*")
        shutil.copytree(folder, folder / "adapter", ignore=not_the_models, dirs_exist_ok=True)  # the tokenizer's files
    _save_model(optimiser, folder, pad_token_id)
    if processes.is_main():
        save_adapter(optimiser.model, optimiser.weights(), folder / "adapter")
        record_base(folder / "adapter", optimiser.model.trunk.pretrained, merged=folder)


def _save_model(optimiser: Optimiser, folder: Path, pad_token_id: int | None) -> None:
    model = optimiser.model
    stock = model.backbone
    config = _saved_config(stock, pad_token_id)
    if model.adapter is not None or has_merged_adapter(model.trunk.pretrained):
        setattr(config, MARK, True)
    values = _SavedValues(optimiser)
    if pad_token_id is not None and not isinstance(stock, TrunkWithHead):
        values.extend_embedding(config, pad_token_id + 1)
    release_freed_memory()
    write_weights(saved_model(stock), _stored_tensors(stock), values, folder)
    if processes.is_main():
        if isinstance(stock, TrunkWithHead):
            safetensors.torch.save_file({HEAD_WEIGHT: values(stock.score.weight)}, folder / HEAD_FILE)
        config.save_pretrained(folder)
        share_weights_like(folder / "config.json")


def _stored_tensors(stock: Any) -> dict[str, Tensor]:
    """Return what is saved of a model, by the names that it would have without adapters."""
    tensors = saved_model(stock).state_dict(keep_vars=True)
    return {name.replace(".base_layer", ""): tensor for name, tensor in tensors.items() if ".lora_" not in name}


class _SavedValues:
    """Gives the fp32 value to save for any one of a model's tensors. Every process must ask for the same ones."""

    def __init__(self, optimiser: Optimiser) -> None:
        model = optimiser.model
        self._trunk = model.trunk
        masters = optimiser.weights()
        self._masters: dict[Tensor, Tensor] = {model.get_parameter(name): master for name, master in masters.items()}
        self._updates: dict[Tensor, list[Any]] = {}
        self._in_files: dict[Tensor, Tensor] = {}
        self._extra_rows: dict[Tensor, int] = {}
        if model.adapter is not None:
            for layer, update in [*unrounded_frozen_updates(model.backbone), *trained_updates(model, masters)]:
                self._updates.setdefault(getattr(layer, update.matrix), []).append((layer, update))
            self._in_files = _unrounded_base(model.trunk)
        self._files = MappedFiles()

    def extend_embedding(self, config: Any, vocab_size: int) -> None:
        """If the embedding has fewer rows than this, add rows of zeros, and note that in `config`."""
        embedding = self._trunk.stock.get_input_embeddings().weight
        if vocab_size > len(embedding):
            self._extra_rows[embedding] = vocab_size - len(embedding)
            config.get_text_config().vocab_size = vocab_size

    @torch.no_grad()
    def __call__(self, tensor: Tensor) -> Tensor:
        value = whole(self._masters.get(tensor, self._trunk.unrounded.get(tensor, tensor)).detach()).cpu()
        if not (processes.is_main() and value.is_floating_point()):
            return value
        if tensor in self._in_files and tensor not in self._masters:
            stored = self._in_files[tensor]
            if torch.equal(stored.to(value.dtype), value):  # if not, an earlier adapter has replaced it
                value = stored.to(torch.float32, copy=True)
            self._files.release(stored)
        value = value.to(torch.float32, copy=tensor in self._updates)
        for layer, update in self._updates.get(tensor, ()):
            merge_update(layer, update, value)
        if tensor in self._extra_rows:
            value = torch.nn.functional.pad(value, (0, 0, 0, self._extra_rows[tensor]))
        return value


def _unrounded_base(trunk: Trunk) -> dict[Tensor, Tensor]:
    """If loading rounded the frozen weights, return each as its file has it. Only the main process gets them."""
    if processes.on_main(trunk.pretrained.has_changed)():
        say(f"{trunk.pretrained.name} has changed during the run, so model/ is made from the weights in memory.")
        return {}
    stored = {}
    if trunk.rounded_from is not None and processes.is_main():
        with suppress(UserError):  # an earlier run's base may have gone. The weights in memory are what it trained on
            stored = _stored_tensors(_opened(trunk, trunk.rounded_from))
    return {tensor: stored[name].detach() for name, tensor in _stored_tensors(trunk.stock).items() if name in stored}


def _opened(trunk: Trunk, pretrained: Pretrained) -> Any:
    """Open a model in this trunk's role. Its matrices are read only as they are used."""
    if trunk.stock.can_generate():
        return open_stock(policy_class(pretrained), pretrained, torch.float32).stock
    return open_stock(scorer_class(pretrained), pretrained, torch.float32, **ONE_OUTPUT).stock


def saved_weights(model: Model, folder: Path) -> dict[str, Tensor]:
    """Return the masters that were saved in this folder, which is that of the adapter if the model trains one."""
    if model.adapter is None:
        stock = _opened(model.trunk, Pretrained.find(str(folder), model.trunk.pretrained.trusted))
        weights = {name: stock.get_parameter(name.removeprefix("backbone.")).detach() for name in model.trained}
        return {name: weight[: len(model.get_parameter(name))] for name, weight in weights.items()}  # less any pad
    with loading(str(folder)):
        stored = safetensors.torch.load_file(folder / WEIGHTS)
    names_in_file = {weight: name for name, weight in adapter_weights(model.trunk, model.adapter).items()}
    return {
        name: stored[names_in_file.get(model.get_parameter(name), PREFIX + name.removeprefix("backbone."))]
        for name in model.trained
    }


def _saved_config(stock: Any, pad_token_id: int | None) -> Any:
    config = copy.deepcopy(stock.config)
    for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = torch.float32
    if isinstance(stock, TrunkWithHead):
        # The trunk keeps its own pad id. No classifier will pool by it, and XGLM's table of positions depends on it.
        config.architectures = [type(stock.stock).__name__]
        setattr(config, HEAD_MARK, True)
        if not stock.is_bare:
            setattr(config, TRUNK_PLACE, [language_model_class(config).__name__, stock.trunk_path])
        return config
    config.architectures = [type(stock).__name__]
    if pad_token_id is not None:
        config.pad_token_id = pad_token_id
        config.get_text_config().pad_token_id = pad_token_id
    return config


def _add_stop_ids(generation_config: Any, stop_ids: Collection[int]) -> None:
    named = listed(generation_config.eos_token_id)
    if missing := sorted(set(stop_ids) - set(named)):
        generation_config.eos_token_id = [*named, *missing]
