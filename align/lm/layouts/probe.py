"""Deciding, at load, whether a model can take the packed layout, and how it bears bf16."""

from typing import Any

import torch
from torch import Tensor

from align.lm.backends.shortcuts import NeededRows, plain_last_block, use_fast_rotary
from align.lm.layouts.attention import IMPLEMENTATION, UNROUNDED, Layer
from align.lm.layouts.packed import Packed
from align.lm.model import Model
from align.records import Group, Reply

FAR = 16  # from zero, for the mean logit: beyond this, bf16 counts in eighths or worse
LARGE_SCORE = 2**10  # for |q||k|, scaled. GPT-2 and SmolLM2 stay under 250, and Pythia passes 50,000
FRAGILE = 0.1  # of the hidden states' spread. A jolt moves SmolLM2's by under 0.05, and Pythia's by 0.2 to 0.6
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # the error's norm, as a share of the result's


def choose_layout(model: Model) -> str | None:
    """Switch to the packed layout if it gives what the stock forward pass gives. Otherwise return the reason."""
    if model.head is None and model.backbone.get_output_embeddings() is None:
        return "it pools in its own way"
    if (windows := _windows(model.config)) is None:
        return "it has layers other than causal attention"
    config, stock = model.backbone.config, model.backbone.config._attn_implementation
    kinds = {module: type(module) for module in model.backbone.modules()}
    try:
        reason = _disagreement(model, windows)
    except Exception as error:  # an architecture can fail in any way on a layout that it does not expect
        reason = f"packing raised {type(error).__name__}"
    if reason is not None:
        model.trunk.windows, config._attn_implementation = None, stock
        for module, kind in kinds.items():
            module.__class__ = kind
    elif model.trunk.hardware.device.type == "cpu" and (block := plain_last_block(model.trunk.layers())):
        model.trunk.needed = NeededRows(block)
    return reason


def _windows(config: Any) -> tuple[int | None, ...] | None:
    """From the config, because some models keep their window only in the mask, and no short probe would reach it."""
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    by_type = {"full_attention": None, "sliding_attention": window or None}
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(by_type[kind] for kind in types) if set(types) <= set(by_type) else None


class _Watched(Packed):
    """Notes how large each layer's scores can be. It moves each number of a key by up to `jolt` of itself."""

    def __init__(self, group: Group, windows: tuple[int | None, ...], device: torch.device) -> None:
        super().__init__([group], windows, device, whole=True)
        self.scores: list[tuple[int, float]] = []
        self.jolt = 0.0

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        longest = query.float().norm(dim=-1).max() * key.float().norm(dim=-1).max()
        self.scores.append((layer.index, float(longest) * layer.scale))
        if self.jolt:
            noise = torch.arange(key.numel(), device=key.device).view(key.shape).square().sin()
            key = (key * (1 + self.jolt * noise)).to(key.dtype)
        return super().attend(layer, query, key, value)


@torch.no_grad()
def _disagreement(model: Model, windows: tuple[int | None, ...]) -> str | None:
    ids = torch.randint(model.config.vocab_size, (4, 3), generator=torch.Generator().manual_seed(0)).tolist()
    group = Group(ids[0], (Reply(ids[1]), Reply(ids[2]), Reply(ids[3])))
    rows = torch.tensor([[*group.prompt, *reply.ids] for reply in group.replies], device=model.device)
    stock = model.backbone if model.head is None else model.backbone.base_model
    expected = stock(input_ids=rows, attention_mask=torch.ones_like(rows), use_cache=False)[0]

    model.trunk.windows, model.backbone.config._attn_implementation = windows, UNROUNDED
    if model.trunk.hardware.device.type == "cpu":
        use_fast_rotary(model.backbone)
    layout = _Watched(group, windows, model.device)
    found = model.hidden(layout.ids, layout.positions, layout)[0, torch.tensor(layout.paths)]
    if [index for index, _ in layout.scores] != list(range(len(windows))):
        return "not every layer calls the attention function once"
    if max(score for _, score in layout.scores) <= LARGE_SCORE:
        model.backbone.config._attn_implementation = IMPLEMENTATION
    else:
        layout.jolt = torch.finfo(torch.bfloat16).eps
        jolted = model.hidden(layout.ids, layout.positions, layout)[0, torch.tensor(layout.paths)]
        centre = found.float().mean((0, 1))
        model.trunk.needs_fp32 = _error(jolted - centre, found - centre) > FRAGILE
    if model.head is None:
        output = model.output_layer()
        found = output.finish(output.project(found))[0]
        model.trunk.far_logits = bool(expected.float().mean().abs() > FAR)
    return None if _error(found, expected) <= TOLERANCE[model.trunk.dtype] else "packing changes its results"


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12))
