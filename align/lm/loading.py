"""Loading weights into a role."""

from typing import Any

import torch
import transformers
from torch import nn

from align.errors import UserError
from align.hardware import Hardware
from align.lm.model import Model
from align.lm.probe import choose_layout
from align.pretrained import Pretrained, loading, quietly
from align.terminal import say


def load_policy(pretrained: Pretrained, hardware: Hardware, trainable: bool = False) -> Model:
    """A model that is to be trained loads in fp32, and its `Optimiser` lowers the precision."""
    if pretrained.is_classifier:
        raise UserError(f"{pretrained.name} is a classifier or reward model, and cannot write replies.")
    backbone, missing = _load(transformers.AutoModelForCausalLM, pretrained, hardware, trainable)
    _require_weights(pretrained, missing)
    if not getattr(backbone.config, "is_decoder", True) and hasattr(backbone.base_model, "encoder"):
        raise UserError(f"{pretrained.name} is an encoder, and cannot write replies.")
    return _prepare(pretrained, Model(backbone, None, hardware.micro_tokens), trainable)


def load_scorer(pretrained: Pretrained, hardware: Hardware, trainable: bool = False) -> Model:
    """A sequence classifier. One that is to be trained has one output, and a new head unless it had such a one."""
    if not trainable and not pretrained.is_classifier:
        raise UserError(
            f"{pretrained.name} is not a reward model or sequence classifier, so its scores would be random. "
            "Train one with align reward."
        )
    options = {"num_labels": 1, "problem_type": None, "ignore_mismatched_sizes": True} if trainable else {}
    backbone, missing = _load(
        transformers.AutoModelForSequenceClassification, pretrained, hardware, trainable, **options
    )
    inside = backbone.base_model_prefix + "."
    new = {name for name in missing if trainable and (not name.startswith(inside) or ".pooler." in name)}
    _require_weights(pretrained, missing - new)
    head = getattr(backbone, "score", None)  # a decoder's: no bias, and read at the last token
    if not isinstance(head, nn.Linear):
        head = None
    elif "score.weight" in new:
        nn.init.zeros_(head.weight)
    model = _prepare(pretrained, Model(backbone, head, hardware.micro_tokens), trainable)
    if head is not None:
        head.float()
    return model


def _load(
    kind: Any, pretrained: Pretrained, hardware: Hardware, trainable: bool, **options: Any
) -> tuple[Any, set[str]]:
    # The stock default leaves out attention caps, so a capped model would not be itself.
    capped = getattr(pretrained.config.get_text_config(), "attn_logit_softcapping", None)
    with loading(pretrained.name):
        backbone, report = kind.from_pretrained(
            pretrained.source,
            dtype=torch.float32 if trainable else hardware.dtype,
            attn_implementation="eager" if capped else None,
            trust_remote_code=pretrained.trusted,
            weights_only=True,
            output_loading_info=True,
            **options,
        )
    for module in backbone.modules():
        for name, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, nn.GELU("tanh"))  # the same function in one kernel, not eight
    return backbone.to(hardware.device), {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}


def _require_weights(pretrained: Pretrained, missing: set[str]) -> None:
    if missing:
        raise UserError(f"{pretrained.name} lacks weights that this role needs, such as {min(missing)}.")


def _prepare(pretrained: Pretrained, model: Model, trainable: bool) -> Model:
    with quietly():
        reason = choose_layout(model)
    if reason:
        say(f"{pretrained.name} runs on padded batches: {reason}.")
    return model.requires_grad_(trainable)
