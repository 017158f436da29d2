"""LoRA (Hu et al. 2021) through peft. Each role that trains has an adapter of its own, on one frozen trunk."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from align.errors import UserError
from align.lm.model import Model, Trunk
from align.lm.weights import experts
from align.lm.weights.lineage import adapter_folder, is_adapter_on
from align.lm.weights.low_rank import round_once
from align.lm.weights.targets import Targets, find_targets
from align.lm.weights.trunk_with_head import TrunkWithHead
from align.lm.weights.updates import ALPHA, LowRankUpdate
from align.stored.load_errors import loading
from align.stored.peft_adapter import PREFIX, WEIGHTS
from align.stored.pretrained import Pretrained
from align.stored.reward_head import HEAD_WEIGHT
from align.system import optional
from align.system.files import share_weights_like


def adapter_configs(trunk: Trunk) -> dict[str, Any]:
    """peft's config of each adapter on this trunk, by the adapter's name."""
    return getattr(trunk.for_peft, "peft_config", {})


def add_adapter(trunk: Trunk, name: str, rank: int) -> None:
    """Add an adapter to each of the text model's matrices, and switch it on. At first it changes nothing."""
    peft = optional.peft()
    stock = trunk.stock
    with warnings.catch_warnings(action="ignore"):  # of Conv1D's transposed weights, and of a second adapter
        try:
            peft.inject_adapter_in_model(_lora_config(trunk, rank), trunk.for_peft, name)
        except ValueError as error:
            raise UserError(f"{trunk.pretrained.name} cannot take --lora-rank: {error}") from error
    trunk.adapted = [module for module in stock.eval().modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    for layer in trunk.adapted:
        if trunk.dtype != torch.float32 or experts.matrices(layer.get_base_layer()):
            round_once(layer)
    for weight in adapter_weights(trunk, name).values():  # peft takes the precision in which a matrix is stored
        weight.data = weight.data.to(trunk.dtype)
    trunk.activate(name)


def _targets(trunk: Trunk) -> Targets:
    """Leave out any layer whose weights peft would rename as it loads them, taking them for an older checkpoint's."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    if trunk.targets is None:
        targets = find_targets(trunk.stock)
        names = {path: f"{PREFIX}{path}.lora_A.weight" for path in targets.modules}
        stand_ins = {name: torch.empty(1, 1) for name in names.values()}
        loaded = convert_peft_adapter_state_dict_for_transformers(trunk.stock, optional.peft().LoraConfig(), stand_ins)
        trunk.targets = targets._replace(modules=[path for path, name in names.items() if name in loaded])
    return trunk.targets


def _lora_config(trunk: Trunk, rank: int, **settings: Any) -> Any:
    modules, parameters, _ = _targets(trunk)
    return optional.peft().LoraConfig(
        r=rank, lora_alpha=ALPHA, target_modules=modules, target_parameters=parameters or None, **settings
    )


def adapter_weights(trunk: Trunk, name: str) -> dict[str, Tensor]:
    """An adapter's parameters, by their names in peft's files."""
    return _select_adapter(trunk, name, dict(trunk.stock.named_parameters()))


def _select_adapter(trunk: Trunk, name: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Pick one adapter's weights out of these, and give them their names in peft's files."""
    # By default peft would ask the hub whether the base model's vocabulary has changed.
    selected = optional.peft().get_peft_model_state_dict(trunk.for_peft, weights, name, save_embedding_layers=False)
    return {PREFIX + path: weight for path, weight in selected.items()}


@torch.no_grad()
def copy_adapter(trunk: Trunk, name: str, rank: int, weights: Mapping[str, Tensor]) -> None:
    """Add an adapter that starts as these weights. It changes nothing in a layer that they leave out."""
    add_adapter(trunk, name, rank)
    for path, weight in adapter_weights(trunk, name).items():
        weight.copy_(weights.get(path, weight))


def scorer_on(trunk: Trunk, pretrained: Pretrained) -> Model | None:
    """Load a reward model as an adapter on this trunk. Returns None if it was not trained as one on these weights."""
    if not (pretrained.is_classifier and is_adapter_on(pretrained, trunk.pretrained, trunk.hardware.in_4bit)):
        return None
    with loading(pretrained.name):
        weights = safetensors.torch.load_file(adapter_folder(pretrained) / WEIGHTS)
    score = weights.get(PREFIX + HEAD_WEIGHT)
    targets = _targets(trunk)
    layers = {*targets.modules, *(path.rpartition(".")[0] for path in targets.parameters)}
    changed = {_layer_path(path) for path, weight in weights.items() if ".lora_B." in path and weight.any()}
    if score is None or not changed <= layers:
        return None
    name = f"reward{len(adapter_configs(trunk))}"
    rank = min(len(weight) for path, weight in weights.items() if ".lora_A." in path)  # a stack's is a multiple
    copy_adapter(trunk, name, rank, weights)
    head = nn.Linear(score.shape[1], 1, bias=False, device=trunk.device).requires_grad_(False)
    head.weight.copy_(score)
    return Model(trunk, head, name)


def save_adapter(model: Model, masters: Mapping[str, Tensor], folder: Path) -> None:
    """Save the role's adapter as peft loads it, with a reward model's head.

    peft's `save_pretrained` cannot do this: it belongs to a `PeftModel`, which would hold a second copy of the head,
    and which our roles, each with its own head on a shared trunk, do without.
    """
    assert model.adapter is not None
    trained = {name.removeprefix("backbone."): master.cpu() for name, master in masters.items()}
    head = {path: weight for path, weight in trained.items() if ".lora_" not in path}
    head_modules = sorted({"pooler" if ".pooler." in path else path.partition(".")[0] for path in head})
    if isinstance(model.backbone, TrunkWithHead):
        head_modules = []  # peft has no classifier to put the head in, and loads the adapter on the causal LM
    config = adapter_configs(model.trunk)[model.adapter]
    _lora_config(
        model.trunk,
        config.r,
        fan_in_fan_out=config.fan_in_fan_out,
        modules_to_save=head_modules or None,
        task_type="SEQ_CLS" if head_modules else "CAUSAL_LM",
        base_model_name_or_path=model.trunk.pretrained.source,
    ).save_pretrained(str(folder))
    weights = _select_adapter(model.trunk, model.adapter, trained)
    weights |= {PREFIX + path: weight for path, weight in head.items()}
    safetensors.torch.save_file(weights, folder / WEIGHTS)
    share_weights_like(folder / "adapter_config.json")


def trained_updates(model: Model, masters: Mapping[str, Tensor]) -> Iterator[tuple[nn.Module, LowRankUpdate]]:
    """Yield each layer that the role's adapter changes, with its update in fp32.

    They are merged by `merge_update`. peft's `merge_and_unload` needs the whole model in fp32, makes each update as a
    whole matrix before adding it, and does not know the earlier adapters.
    """
    for name, down in masters.items():
        if ".lora_A." in name:
            wrapper: Any = model.get_submodule(name.partition(".lora_A.")[0])
            up = masters[name.replace(".lora_A.", ".lora_B.")]
            yield wrapper.get_base_layer(), LowRankUpdate(down, up, getattr(wrapper, "parameter_name", "weight"))


def _layer_path(name: str) -> str:
    """Return the path, in the stock model, of the layer that an adapter's weight belongs to."""
    return name.removeprefix(PREFIX).partition(".lora_")[0].replace(".base_layer", "")
