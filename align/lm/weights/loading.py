"""Loading weights into a role. One that is to be trained whole loads in fp32, and its `Optimiser` lowers that."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

from align.errors import UserError
from align.lm.layouts.probe import choose_layout
from align.lm.model import Model, Trunk
from align.lm.weights import earlier_adapters
from align.lm.weights.adapters import adapter_weights, add_adapter, copy_adapter
from align.lm.weights.lineage import lineage
from align.stored.pretrained import Pretrained, loading, quietly
from align.system.hardware import Hardware
from align.system.terminal import say

ONE_OUTPUT = {"num_labels": 1, "problem_type": None, "ignore_mismatched_sizes": True}


def load_policy(pretrained: Pretrained, hardware: Hardware, trainable: bool = False, rank: int | None = None) -> Model:
    """With a `rank`, an adapter trains in place of the weights."""
    if pretrained.is_classifier:
        raise UserError(f"{pretrained.name} is a classifier or reward model, and cannot write replies.")
    trunk, missing = _load(transformers.AutoModelForCausalLM, pretrained, hardware, trainable and not rank)
    _require_weights(pretrained, missing)
    if not getattr(trunk.stock.config, "is_decoder", True) and hasattr(trunk.stock.base_model, "encoder"):
        raise UserError(f"{pretrained.name} is an encoder, and cannot write replies.")
    model = _probed(Model(trunk), aloud=True)
    if finer := _finer(trunk):
        del model, trunk
        return load_policy(pretrained, finer, trainable, rank)
    return _to_train(model, "policy", rank) if trainable else model


def load_scorer(pretrained: Pretrained, hardware: Hardware, trainable: bool = False, rank: int | None = None) -> Model:
    """A sequence classifier. One that is to be trained has one output, and a new head unless it had such a one."""
    if not trainable and not pretrained.is_classifier:
        raise UserError(
            f"{pretrained.name} is not a reward model or sequence classifier, so its scores would be random. "
            "Train one with align reward."
        )
    kind, options = transformers.AutoModelForSequenceClassification, ONE_OUTPUT if trainable else {}
    trunk, missing = _load(kind, pretrained, hardware, trainable and not rank, **options)
    inside = trunk.stock.base_model_prefix + "."
    on_top = [name for name, _ in trunk.stock.named_parameters() if not name.startswith(inside) or ".pooler." in name]
    _require_weights(pretrained, missing - set(on_top if trainable else ()))
    head = getattr(trunk.stock, "score", None)  # a decoder's: no bias, and read at the last token
    if not isinstance(head, nn.Linear):
        head = None
    elif "score.weight" in missing:
        nn.init.zeros_(head.weight)
    model = _probed(Model(trunk, head), aloud=True)
    if finer := _finer(trunk):
        del model, trunk
        return load_scorer(pretrained, finer, trainable, rank)
    if head is not None:
        head.float()
    return _to_train(model, "reward", rank, [f"backbone.{name}" for name in on_top]) if trainable else model


def reference_for(policy: Model) -> Model:
    """The policy as it was loaded, frozen. Under LoRA, that is its own trunk with no adapter."""
    trunk = policy.trunk
    if policy.adapter is None:
        reference = Model(_load(transformers.AutoModelForCausalLM, trunk.pretrained, trunk.hardware, False)[0])
        _probed(reference)
    else:
        reference = Model(trunk)
    reference.temperature = policy.temperature
    return reference


def critic_from(source: Model, rank: int | None = None) -> Model:
    """A scorer's weights and head, or a policy's starting weights with a zero head. It trains none of the source's."""
    size = (source.head or source.backbone.get_output_embeddings()).weight.shape[1]
    head, trunk = nn.Linear(size, 1, device=source.device), source.trunk
    weight = torch.zeros(1, size) if source.head is None else source.head.weight
    head.load_state_dict({"weight": weight, "bias": torch.zeros(1)})
    if not rank:
        stock, _ = load_stock(transformers.AutoModel, trunk.pretrained, torch.float32)
        trunk = Trunk(stock, trunk.pretrained, trunk.hardware)
        return _to_train(_probed(Model(trunk, head)), "critic", None)
    if source.head is not None and source.adapter is not None:
        copy_adapter(trunk, "critic", adapter_weights(trunk, source.adapter))
    return _to_train(Model(trunk, head), "critic", rank, ["head.weight", "head.bias"])


def load_stock(kind: Any, pretrained: Pretrained, dtype: torch.dtype, **options: Any) -> tuple[Any, set[str]]:
    """On the CPU. Returns also the names of the weights that its files did not have."""
    # The stock default leaves out attention caps, so a capped model would not be itself.
    capped = getattr(pretrained.config.get_text_config(), "attn_logit_softcapping", None)
    with loading(pretrained.name):
        stock, report = kind.from_pretrained(
            pretrained.source,
            dtype=dtype,
            attn_implementation="eager" if capped else None,
            trust_remote_code=pretrained.trusted,
            weights_only=True,
            use_kernels=False,  # or it may fetch compiled layers from the hub
            output_loading_info=True,
            **options,
        )
    if getattr(stock, "peft_config", None):
        raise UserError(f"{pretrained.name} holds an adapter that is not merged. Merge it with peft first.")
    return stock, {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}


def _load(kind: Any, pretrained: Pretrained, hardware: Hardware, whole: bool, **options: Any) -> tuple[Trunk, set[str]]:
    """A model that is to be trained `whole` loads in fp32. A LoRA run's loads as its `lineage` says."""
    parts = lineage(pretrained, hardware, whole)
    if parts.hardware != hardware:
        cause = "it is trained whole" if whole else "its adapter and unchanged base are not both at hand"
        say(f"{pretrained.name} runs in fp32: bf16 would round away what LoRA taught it, and {cause}.")
    if parts.adapters and kind is transformers.AutoModelForSequenceClassification:
        options = ONE_OUTPUT
    stock, missing = load_stock(kind, parts.base, torch.float32 if whole else parts.hardware.dtype, **options)
    for folder in parts.adapters:
        missing -= earlier_adapters.attach(stock, folder)
    return Trunk(stock, pretrained, parts.hardware), missing


def _require_weights(pretrained: Pretrained, missing: set[str]) -> None:
    if missing:
        raise UserError(f"{pretrained.name} lacks weights that this role needs, such as {min(missing)}.")


def _probed(model: Model, aloud: bool = False) -> Model:
    with quietly():
        reason = choose_layout(model)
    if reason and aloud:
        say(f"{model.trunk.pretrained.name} runs on padded batches: {reason}.")
    return model


def _finer(trunk: Trunk) -> Hardware | None:
    """What to load it again for, if the precision was left to us and bf16 would spoil its results."""
    if not (trunk.needs_fp32 and trunk.hardware.auto_precision and trunk.hardware.dtype == torch.bfloat16):
        return None
    say(f"{trunk.pretrained.name} runs in fp32: its attention scores are too large for bf16.")
    return replace(trunk.hardware, dtype=torch.float32)


def _to_train(model: Model, role: str, rank: int | None, heads: list[str] | None = None) -> Model:
    weights = dict(model.named_parameters())
    if rank:
        _ = model.trunk.pretrained.identity  # noted now, so that saving can tell whether the folder has changed since
        if not adapter_weights(model.trunk, role):
            add_adapter(model.trunk, role, rank)
        model.adapter, own = role, set(adapter_weights(model.trunk, role).values())
        weights = {name: weight for name, weight in model.named_parameters() if weight in own or name in (heads or ())}
    model.trained = list(weights)
    for weight in weights.values():
        weight.requires_grad_(True)
    return model
