"""An adapter that was trained before, here or elsewhere, as a frozen part of the model under every role.

peft reads it, and is then taken out again: it switches one adapter off to switch another on, and trains whichever is
on.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from align.errors import UserError
from align.lm.weights import experts
from align.lm.weights.four_bit import FourBitLinear
from align.lm.weights.low_rank import add_frozen_update, update_of
from align.lm.weights.updates import ALPHA
from align.stored.architecture import head_names, path_of, text_modules, without_towers
from align.stored.load_errors import loading
from align.stored.peft_adapter import PREFIX
from align.stored.reward_head import HEAD_WEIGHT
from align.system import optional

NAME = "default"


@torch.no_grad()
def attach(stock: Any, source: str, in_4bit: bool) -> set[str]:
    """Make an adapter part of the model. Returns the names of the head's weights that came with it.

    An fp32 model has it merged in. In fewer bits that would round it away, so there it must be plain LoRA, and runs
    beside the layers.
    """
    peft = optional.peft()
    dtype = stock.dtype
    with loading(source), warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        config = peft.PeftConfig.from_pretrained(source)
        weights = {name.removeprefix(PREFIX): w for name, w in peft.load_peft_weights(source, device="cpu").items()}
        heads = set() if stock.can_generate() else _take_head(stock, config, weights)
        _resize_embedding(stock, weights)
        weights = _named_as_in(stock, config, weights)
        config.task_type = None  # or peft would wrap the head
        adapted = peft.PeftModel(stock, config, NAME)  # its factors are in fp32
        report = peft.set_peft_model_state_dict(adapted, {PREFIX + name: w for name, w in weights.items()}, NAME)
        if report.unexpected_keys:
            name = min(report.unexpected_keys).removeprefix(PREFIX)
            raise UserError(f"{source} does not fit its base model, which has no place for {name}.")
        if dtype == torch.float32 and not in_4bit:
            adapted.merge_and_unload()
        else:
            _freeze_updates(stock, dtype)
            adapted.unload()
    output = stock.get_output_embeddings()
    if output is not None and output.weight is not stock.get_input_embeddings().weight:
        stock.config.tie_word_embeddings = stock.config.get_text_config().tie_word_embeddings = False
    return heads


def _take_head(scorer: Any, config: Any, weights: dict[str, Tensor]) -> set[str]:
    """Move the weights of a head out of `weights`, and into the scorer where they fit. Returns the names of those."""
    taken = set()
    for name in set(head_names(scorer)) & set(weights):
        weight, own = weights.pop(name), scorer.get_parameter(name)
        if weight.shape == own.shape:
            own.data = weight.to(torch.float32 if name == HEAD_WEIGHT else scorer.dtype, copy=True)
            taken.add(name)
    for name in [name for name in weights if name.startswith("lm_head.")]:
        del weights[name]
    saved_whole = getattr(config, "modules_to_save", None) or ()
    config.modules_to_save = [module for module in saved_whole if any(f"{module}." in name for name in weights)] or None
    return taken


def _resize_embedding(stock: Any, weights: dict[str, Tensor]) -> None:
    """An adapter that was trained with added tokens brings a larger embedding."""
    embedding = stock.get_input_embeddings()
    path = path_of(embedding, stock)
    for name in (f"{path}.weight", f"{path}.base_layer.weight"):
        if name in weights and len(weights[name]) != len(embedding.weight):
            stock.resize_token_embeddings(len(weights[name]), mean_resizing=False)


def _named_as_in(stock: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename an adapter that was trained on a multimodal checkpoint's text model alone, with its targets."""
    root = next(iter(text_modules(stock))) + "."
    bare_root = without_towers(root)
    if root == bare_root or not any(name.startswith(f"{bare_root}layers.") for name in weights):
        return weights

    def renamed(name: str) -> str:
        return root + name.removeprefix(bare_root) if name.startswith(bare_root) else name

    for targets in ("target_modules", "target_parameters"):
        if isinstance(names := getattr(config, targets, None), set | list):
            setattr(config, targets, type(names)(map(renamed, names)))
    if config.peft_type == "LORA":  # a pattern or an ending might miss now, or also name another tower's layers
        layers = {renamed(name).partition(".lora_")[0] for name in weights if ".lora_" in name}
        modules = stock.named_modules()
        config.target_modules = {path for path, module in modules if path in layers and not experts.matrices(module)}
    return {renamed(name): weight for name, weight in weights.items()}


def _freeze_updates(stock: Any, dtype: torch.dtype) -> None:
    """Give each of peft's updates to its layer, at our scale. One on a matrix that we cannot run beside is merged."""
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    for path, module in list(stock.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):  # unloading would put the base's own module back
            stock.set_submodule(path, module.modules_to_save[NAME].to(dtype))
    for wrapper in [module for module in stock.modules() if isinstance(module, LoraLayer)]:
        layer = wrapper.get_base_layer()
        down, up, matrix = update = update_of(wrapper, NAME)
        if not up.any():  # it was never trained, as in a tower that saw no pictures
            continue
        if matrix in experts.matrices(layer) or not hasattr(wrapper, "parameter_name"):
            scale = wrapper.scaling[NAME] * wrapper.r[NAME] / ALPHA
            add_frozen_update(layer, update._replace(down=down.detach(), up=up * scale), dtype)
        else:
            wrapper.merge()
    for path, module in list(stock.named_modules()):
        if isinstance(module, LoraLayer) and isinstance(layer := module.get_base_layer(), FourBitLinear):
            stock.set_submodule(path, layer)  # unloading would try to set its weight
