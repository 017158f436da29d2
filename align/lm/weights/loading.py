"""Loading weights into a role. One that is to be trained whole loads in fp32, and its `Optimiser` lowers that."""

import gc
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from align.errors import UserError
from align.lm.model import Model, Trunk
from align.lm.probes import copy_findings, probe
from align.lm.probes.stock import overflows_fp16, refuse_if_16_bits_fail, refuse_if_no_gradient
from align.lm.weights import earlier_adapters
from align.lm.weights.adapters import adapter_configs, adapter_weights, add_adapter, copy_adapter
from align.lm.weights.four_bit import layers_to_quantise, packed_layers
from align.lm.weights.lineage import Lineage, has_merged_adapter, lineage
from align.lm.weights.materialising import CPU, materialise, materialise_all_but_layers
from align.lm.weights.trunk_with_head import TrunkWithHead, saved_model
from align.stored.architecture import head_names, language_model_class, text_weights
from align.stored.load_errors import loading, quietly
from align.stored.pretrained import DEQUANTISED, Pretrained
from align.stored.reward_head import HEAD_WEIGHT
from align.system import optional
from align.system.allocator import release_freed_memory
from align.system.hardware import Hardware
from align.system.terminal import say
from align.system.transformers_private import forget_stored_form, matrices_as_stored

ONE_OUTPUT = {"num_labels": 1, "problem_type": None, "ignore_mismatched_sizes": True}
WORTH_A_COLLECTION = 2e8  # weights. A garbage collection takes a fifth of a second


def load_policy(pretrained: Pretrained, hardware: Hardware, trainable: bool = False, rank: int | None = None) -> Model:
    """Load a causal LM. With a `rank`, an adapter trains in place of its weights."""
    load = partial(_load_causal_lm, pretrained, trained_whole=trainable and not rank)
    model = _load_with_fp32_fallback(load, hardware)
    return _make_trainable(model, "policy", rank) if trainable else model


def load_scorer(pretrained: Pretrained, hardware: Hardware, trainable: bool = False, rank: int | None = None) -> Model:
    """Load a reward model or a sequence classifier.

    One that is to be trained may start from a language model. It has one output, and gets a new head if it had none.
    """
    if not trainable and not pretrained.is_classifier:
        raise UserError(
            f"{pretrained.name} is not a reward model or sequence classifier, so its scores would be random. "
            "Train one with align reward."
        )
    load = partial(_load_classifier, pretrained, trainable=trainable, trained_whole=trainable and not rank)
    model = _load_with_fp32_fallback(load, hardware)
    if model.head is not None:
        model.head.float()
    if not trainable:
        return model
    return _make_trainable(model, "reward", rank, [f"backbone.{name}" for name in head_names(model.backbone)])


def policy_class(pretrained: Pretrained) -> Any:
    """The class that loads this model to write replies. Raises if it cannot."""
    if pretrained.is_classifier:
        raise UserError(f"{pretrained.name} is a classifier or reward model, and cannot write replies.")
    if pretrained.config.is_encoder_decoder:
        raise UserError(f"{pretrained.name} has an encoder and a decoder. align trains causal language models.")
    kind = language_model_class(pretrained.config)
    if kind is None:
        raise UserError(
            f"{pretrained.name} cannot write replies: {pretrained.config.model_type} is no causal language model."
        )
    return kind


def scorer_class(pretrained: Pretrained) -> Any:
    """The class that loads this model as a reward model."""
    return TrunkWithHead if pretrained.scores_with_own_head else transformers.AutoModelForSequenceClassification


def reference_for(policy: Model) -> Model:
    """The policy as it was loaded, frozen. Under LoRA, that is its own trunk with no adapter."""
    trunk = policy.trunk
    if policy.adapter is None:
        reference = _load_causal_lm(trunk.pretrained, trunk.hardware, trained_whole=False)
        copy_findings(reference, policy)
    else:
        reference = Model(trunk)
    reference.temperature = policy.temperature
    return reference


def critic_from(source: Model, rank: int | None = None) -> Model:
    """Make a critic that starts as a reward model, or as a policy's starting weights with a zero head.

    It trains none of the source's weights.
    """
    size = source.trunk.traits.hidden_size
    head = nn.Linear(size, 1, device=source.device)
    weight = torch.zeros(1, size) if source.head is None else source.head.weight
    head.load_state_dict({"weight": weight, "bias": torch.zeros(1)})
    trunk = source.trunk
    if not rank:
        parts = lineage(trunk.pretrained, trunk.hardware, trained_whole=True)
        scorer, missing, _ = _load_stock(TrunkWithHead, parts, trained_whole=True)
        del scorer.score
        _require_weights(trunk.pretrained, missing & set(scorer.state_dict()))
        critic = Model(Trunk(scorer.stock if scorer.is_bare else scorer, trunk.pretrained, parts.hardware), head)
        probe(critic)
        return _make_trainable(critic, "critic", None)
    if source.head is not None and source.adapter is not None:
        copy_adapter(trunk, "critic", adapter_configs(trunk)[source.adapter].r, adapter_weights(trunk, source.adapter))
    return _make_trainable(Model(trunk, head), "critic", rank, ["head.weight", "head.bias"])


class Opened(NamedTuple):
    stock: Any
    missing: set[str]  # the names of the weights that no file had
    is_exact: bool  # the precision that was asked for holds the stored weights


def open_stock(kind: Any, pretrained: Pretrained, dtype: torch.dtype, **options: Any) -> Opened:
    """Make a model in `dtype` on the CPU, but for its matrices, which are views of its files."""
    # The stock default leaves out attention caps, so a capped model would not be itself.
    capped = getattr(pretrained.config.get_text_config(), "attn_logit_softcapping", None)
    method = pretrained.quantisation
    if method in DEQUANTISED:  # as it is, it would need kernels from the hub, which have no gradients
        options["quantization_config"] = getattr(transformers, DEQUANTISED[method])(dequantize=True)
    elif method:
        optional.bitsandbytes()
        options["device_map"] = {"": "cpu"}
    with loading(pretrained.name), matrices_as_stored(None if method else dtype) as stored_dtypes:
        stock, report = kind.from_pretrained(
            pretrained.source,
            dtype=dtype,
            attn_implementation="eager" if capped else None,  # never a kernel on the hub, which a config may name
            experts_implementation=None,  # likewise
            trust_remote_code=pretrained.trusted,
            weights_only=True,
            use_kernels=False,  # or it may fetch compiled layers from the hub
            output_loading_info=True,
            **options,
        )
    if method in DEQUANTISED:
        forget_stored_form(saved_model(stock))
    missing = {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}
    return Opened(stock, missing, dtype == torch.float32 or stored_dtypes <= {dtype})


def _load_stock(kind: Any, parts: Lineage, trained_whole: bool, **options: Any) -> Opened:
    """Load a model with its adapters, in fp32 if it is to be trained whole. One to be sharded stays on the CPU."""
    hardware = parts.hardware
    dtype = torch.float32 if trained_whole else hardware.dtype
    opened = open_stock(kind, parts.base, dtype, **options)
    stock = opened.stock
    if sum(weight.numel() for weight in stock.parameters()) > WORTH_A_COLLECTION:
        gc.collect()  # a model's layers refer to themselves, so an earlier one may still be in memory
    with quietly():
        if hardware.in_4bit:
            layers = packed_layers(stock) if parts.base.is_in_4bit else layers_to_quantise(stock)
            materialise(stock, dtype, hardware.device, layers)
        elif hardware.shard and not parts.adapters and (trained_whole or dtype != torch.float32):
            materialise_all_but_layers(stock, dtype)  # not for fp32 adapters, which peft would round as those are
        else:
            materialise(stock, dtype, CPU if hardware.shard else hardware.device)
    if isinstance(stock, TrunkWithHead) and HEAD_WEIGHT in opened.missing:
        with loading(parts.base.name):
            stock.size_new_head()
    for adapter in parts.adapters:
        opened.missing.difference_update(earlier_adapters.attach(stock, adapter, hardware.in_4bit))
    release_freed_memory()
    return opened


def _load_with_fp32_fallback(load: Callable[[Hardware], Model], hardware: Hardware) -> Model:
    """Load and probe a model. Load it again in fp32 if the precision was left to us, and 16 bits would spoil it."""
    model = load(hardware)
    name = model.trunk.pretrained.name
    hardware = model.trunk.hardware
    if (method := model.trunk.pretrained.quantisation) in DEQUANTISED and not hardware.in_4bit:
        say(f"{name} is quantised with {method}, and is unpacked to run, so it takes the memory of a plain model.")
    if hardware.dtype == torch.float16 and overflows_fp16(model):
        cause = "its activations are too large for fp16"
        if not hardware.auto_precision:
            raise UserError(f"{name} cannot run: {cause}. Take --precision bf16 or fp32.")
    else:
        _probe_and_tell(model)
        if not (model.trunk.traits.needs_fp32 and hardware.auto_precision and hardware.dtype != torch.float32):
            return model
        cause = f"its attention scores are too large for {hardware.precision}"
    say(f"{name} runs in fp32: {cause}.")
    del model  # so that the two copies are not held at once
    return _load_with_fp32_fallback(load, hardware.in_fp32_for(name))


def _probe_and_tell(model: Model) -> None:
    name = model.trunk.pretrained.name
    if reason := probe(model):
        say(f"{name} runs on padded batches: {reason}.")
    if model.backbone.can_generate() and not model.takes_our_cache and model.trunk.traits.decoding == "uncached":
        say(f"{name} samples slowly, with no cache: its own does not give what a whole pass gives.")


def _load_causal_lm(pretrained: Pretrained, hardware: Hardware, trained_whole: bool) -> Model:
    trunk, missing = _load_trunk(policy_class(pretrained), pretrained, hardware, trained_whole)
    _require_weights(pretrained, missing)
    return Model(trunk)


def _load_classifier(pretrained: Pretrained, hardware: Hardware, trainable: bool, trained_whole: bool) -> Model:
    options = ONE_OUTPUT if trainable else {}
    if not trainable and has_merged_adapter(pretrained):  # its base may have no head, or another
        options = ONE_OUTPUT | {"num_labels": pretrained.config.num_labels}
    trunk, missing = _load_trunk(scorer_class(pretrained), pretrained, hardware, trained_whole, **options)
    may_be_new = head_names(trunk.stock) if trainable else []
    _require_weights(pretrained, missing - set(may_be_new))
    head = getattr(trunk.stock, "score", None)  # a decoder's has no bias, and is read at the last token
    if not isinstance(head, nn.Linear):
        return Model(trunk)
    if HEAD_WEIGHT in missing:
        nn.init.zeros_(head.weight)
    return Model(trunk, head)


def _load_trunk(
    kind: Any, pretrained: Pretrained, hardware: Hardware, trained_whole: bool, **options: Any
) -> tuple[Trunk, set[str]]:
    """Load a trunk, and return it with the names of the weights that its files did not have.

    A model that is to be trained whole loads in fp32. A LoRA run's model loads as its `lineage` says.
    """
    parts = lineage(pretrained, hardware, trained_whole)
    refuse_what_4_bits_rule_out(pretrained, parts.hardware, trained_whole)
    if parts.hardware.dtype != hardware.dtype:
        cause = "its adapter and unchanged base are not both at hand"
        if trained_whole or pretrained.adapter is not None:
            cause = "it is trained whole" if trained_whole else "its adapter has to be merged"
        say(f"{pretrained.name} runs in fp32: {hardware.precision} would round away what LoRA taught it, and {cause}.")
    stock, missing, is_exact = _load_stock(kind, parts, trained_whole, **options)
    if parts.adapters and stock.can_generate() and (settings := pretrained.json("generation_config.json")):
        with loading(pretrained.name):
            stock.generation_config = transformers.GenerationConfig.from_dict(settings)  # in place of its base's
    trunk = Trunk(stock, pretrained, parts.hardware)
    trunk.rounded_from = None if is_exact else parts.base
    return trunk, missing


def refuse_what_4_bits_rule_out(pretrained: Pretrained, hardware: Hardware, trained_whole: bool) -> None:
    if not hardware.in_4bit:
        return
    if trained_whole:
        raise UserError(f"{pretrained.name} is loaded in 4 bits, which cannot be trained. Add --lora-rank 16.")
    if hardware.shard:
        raise UserError(f"{pretrained.name} is loaded in 4 bits, which --shard cannot divide. Leave one of them out.")


def _require_weights(pretrained: Pretrained, missing: set[str]) -> None:
    if missing:
        raise UserError(f"{pretrained.name} lacks weights that this role needs, such as {min(missing)}.")


def _make_trainable(model: Model, role: str, rank: int | None, heads: Collection[str] = ()) -> Model:
    """Mark what is to train: the text model or, with a `rank`, the role's adapter and the weights in `heads`."""
    if model.windows is None and model.trunk.traits.is_causal and not model.trunk.adapted:
        refuse_if_no_gradient(model)
        if model.trunk.dtype != torch.float32:
            refuse_if_16_bits_fail(model)
    model.trunk.processor_files = model.trunk.pretrained.processor_files()  # read now, in case they go
    if rank:
        _ = model.trunk.pretrained.identity  # noted now, so that saving can tell whether the folder has changed since
        if role not in adapter_configs(model.trunk):
            add_adapter(model.trunk, role, rank)
        model.adapter = role
        chosen = {*adapter_weights(model.trunk, role).values(), *map(model.get_parameter, heads)}
    else:
        chosen = {*text_weights(model.backbone), *(model.head.parameters() if model.head else ())}
    weights = {name: weight for name, weight in model.named_parameters() if weight in chosen}
    model.trained = list(weights)
    for weight in weights.values():
        weight.requires_grad_(True)
    return model
