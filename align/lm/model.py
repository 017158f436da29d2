"""A model in one role: a policy that gives log-probabilities, or a scorer that gives scores and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from align.lm.backends.kernels import use_fast_layers
from align.lm.backends.shortcuts import NeededRows
from align.lm.layouts.packed import Packed
from align.lm.layouts.padded import Padded
from align.lm.logprobs import OutputLayer, token_logprobs
from align.records import Group
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware

Wanted = Literal["logp", "logp and entropy", "values", "scores"]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Outputs:
    """Results in fp32, zero where `mask` is False. What was not wanted is empty."""

    mask: Tensor  # [replies, tokens]: the trained tokens
    logp: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]
    entropy: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]
    values: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]: the state before each token
    scores: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, labels]


class Trunk(nn.Module):
    """A stock Transformers model, which under LoRA several roles share.

    Its weights are used only within its `forward`, as sharding needs. `windows` holds each layer's attention window,
    or is None when the model needs the padded layout.
    """

    def __init__(self, stock: Any, pretrained: Pretrained, hardware: Hardware) -> None:
        super().__init__()
        use_fast_layers(stock.requires_grad_(False), hardware.device.type == "cpu")
        if hardware.device.type == "cpu":
            for weight in stock.parameters():
                weight.data = weight.data.clone()
        if not hardware.shard:
            stock.to(hardware.device)
        self.stock, self.pretrained, self.hardware = stock, pretrained, hardware
        self.device: torch.device = stock.device
        self.dtype: torch.dtype = stock.dtype
        self.size: int = stock.num_parameters()
        self.windows: tuple[int | None, ...] | None = None
        self.far_logits = False  # they sit far from zero, where bf16 is coarse
        self.needs_fp32 = False  # rounding its attention's keys to bf16 changes its results by much
        self.needed: NeededRows | None = None
        self.sharded = False
        self.untied: list[Tensor] = []  # another name for an output matrix that is also the embedding, if it trains
        self.adapted: list[Any] = []  # peft's layers
        self.active: str | None = None

    def forward(self, work: Callable[[], Result], adapter: str | None) -> Result:
        """One role's backward pass must end before another's forward pass begins."""
        if adapter != self.active:
            self.activate(adapter)
        return work()

    def activate(self, adapter: str | None) -> None:
        self.active = adapter
        for layer in self.adapted:
            layer.set_adapter(adapter or [])

    def layers(self) -> list[nn.Module]:
        return [module for module in self.stock.modules() if isinstance(module, GradientCheckpointingLayer)]

    def recompute_activations(self) -> None:
        """Gradient checkpointing. The stock switch does nothing in `eval()`."""
        for layer in self.layers():
            if not isinstance(layer.forward, partial):
                layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False, preserve_rng_state=False)


class Model(nn.Module):
    """A role: a trunk, the adapter that it is run with, if any, and the head that reads it.

    `head` is the fp32 layer from hidden states to scores. A policy has none, and nor has a classifier that pools in
    its own way.
    """

    def __init__(self, trunk: Trunk, head: nn.Linear | None = None, adapter: str | None = None) -> None:
        super().__init__()
        self.backbone: Any = trunk.stock
        self.trunk, self.head, self.adapter = trunk, head, adapter
        self.micro_tokens, self.temperature = trunk.hardware.micro_tokens, 1.0
        self.text_pairs = False  # it is an encoder that takes the prompt and the reply as two segments
        self.trained: list[str] = []  # the names of its weights that an optimiser is to change
        self.eval()  # dropout is off for good: what is scored must be what was sampled

    @property
    def config(self) -> Any:
        return self.backbone.config.get_text_config()

    @property
    def device(self) -> torch.device:
        return self.trunk.device

    @property
    def windows(self) -> tuple[int | None, ...] | None:
        return self.trunk.windows

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities can stand in for a pass's. In bf16 they are some 0.03 a token off."""
        return self.windows is not None and self.trunk.dtype == torch.float32

    def forward(self, groups: Sequence[Group], wanted: Wanted, width: int | None = None) -> Outputs:
        """One pass. Token results are padded to `width`, by default that of the longest reply."""
        return self.trunk(partial(self._pass, groups, wanted, width), self.adapter)

    def _pass(self, groups: Sequence[Group], wanted: Wanted, width: int | None) -> Outputs:
        mask, cells, targets = _reply_tokens(groups, width, self.device)
        layout: Packed | Padded
        if self.windows is not None:
            layout = Packed(groups, self.windows, self.device, whole=wanted == "scores")
        else:
            layout = Padded(groups, getattr(self.config, "pad_token_id", None) or 0, self.device)
        places = layout.last if wanted == "scores" else layout.before[cells[1]]
        if isinstance(layout, Packed):
            states = self.hidden(layout.ids, layout.positions, layout, places)[0]
        else:
            inputs = {"input_ids": layout.ids, "attention_mask": layout.mask, "use_cache": False}
            if self.text_pairs and getattr(self.config, "type_vocab_size", 0) > 1:
                inputs["token_type_ids"] = layout.segments
            if self.head is not None:
                states = self.backbone.base_model(**inputs)[0].flatten(0, 1)
            else:
                states = self.backbone(**inputs).logits
                if wanted == "scores":
                    return Outputs(mask, scores=states.float())
                states = states.flatten(0, 1)

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(mask.numel()).index_copy(0, cells[0], values).view(mask.shape)

        states = states.index_select(0, places)
        if self.head is None:
            logp, entropy = token_logprobs(self.output_layer(), states, targets, wanted == "logp and entropy")
            return Outputs(mask, logp=spread(logp), entropy=spread(entropy))
        scores = self.head(states.float())
        return Outputs(mask, scores=scores) if wanted == "scores" else Outputs(mask, values=spread(scores[:, 0]))

    def hidden(self, ids: Tensor, positions: Tensor, layout: object, places: Tensor | None = None) -> Tensor:
        """With `places` in a single row, the states elsewhere mean nothing."""
        if self.trunk.needed is not None:
            self.trunk.needed.places = None if places is None else places.unique()
        return self.backbone.base_model(input_ids=ids, position_ids=positions, use_cache=False, layout=layout)[0]

    def output_layer(self) -> OutputLayer:
        temperature = self.temperature or 1.0  # greedy sampling needs only the order
        if self.windows is None:
            return OutputLayer(temperature=temperature)
        linear, config = self.backbone.get_output_embeddings(), self.config
        weight, cap = next(iter(self.trunk.untied), linear.weight), getattr(config, "final_logit_softcapping", None)
        centred = self.trunk.far_logits and cap is None and weight.dtype != torch.float32
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return OutputLayer(weight, linear.bias, scale, cap, temperature, centred)


def longest_reply(groups: Sequence[Group]) -> int:
    return max(len(reply.ids) for group in groups for reply in group.replies)


def _reply_tokens(groups: Sequence[Group], width: int | None, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The mask of trained tokens; their places in it, and among all the replies' tokens; and their ids.

    All come from lengths, never from a token's id.
    """
    replies = [reply for group in groups for reply in group.replies]
    present = np.arange(width or longest_reply(groups)) < np.array([[len(reply.ids)] for reply in replies])
    trained = present.copy()
    for row, reply in zip(trained, replies, strict=True):
        if reply.trained is not None:
            row[: len(reply.ids)] = reply.trained
    places = np.stack([np.flatnonzero(trained), np.flatnonzero(trained[present])])
    targets = np.array([token for reply in replies for token in reply.ids], dtype=np.int64)[places[1]]
    mask, cells, ids = (torch.from_numpy(array).to(device) for array in (trained, places, targets))
    return mask, cells, ids
