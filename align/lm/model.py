"""A model in one role: a policy that gives log-probabilities, or a scorer that gives scores and values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from align.lm.backends import Backend, backend_for
from align.lm.layouts.attention import Layout, Windows
from align.lm.layouts.mixers import MixerRows, Mixers
from align.lm.layouts.packed import Packed
from align.lm.layouts.padded import Padded
from align.lm.logprobs import OutputLayer, token_logprobs
from align.lm.shape import Shape
from align.records import Group
from align.stored.architecture import body, text_layers
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware
from align.system.transformers_private import attention_implementation, set_attention_implementation

Wanted = Literal["logp", "logp and entropy", "values", "scores"]
# How a model is sampled if our cache cannot serve it. Where padding would spoil its own, lengths are kept apart.
Decoding = Literal["cached", "cached, by length", "uncached"]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Outputs:
    """Results in fp32, zero where `mask` is False. What was not wanted is empty."""

    mask: Tensor  # [replies, tokens]: the trained tokens
    logp: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]
    entropy: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]
    values: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]: the state before each token
    scores: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, labels]


@dataclass
class Traits:
    """What the probes find of a model, besides its layout."""

    hidden_size: int = 0  # of the states that a head reads
    is_causal: bool = False
    has_plain_output: bool = False  # its logits are one linear layer's, perhaps scaled and capped
    large_logits: bool = False  # they sit far from zero, where bf16 is coarse
    needs_fp32: bool = False  # rounding its attention's keys to bf16 changes its results by much
    stock_attention: str = ""  # the name of the attention function that it was loaded with
    decoding: Decoding = "uncached"


class Trunk(nn.Module):
    """A stock Transformers model, which under LoRA several roles share.

    Its weights are used only within its `forward`, as sharding needs. `windows` holds each layer's attention window,
    or is None when the model needs the padded layout.
    """

    def __init__(self, stock: Any, pretrained: Pretrained, hardware: Hardware) -> None:
        super().__init__()
        self.backend = backend_for(hardware)
        self.backend.prepare(stock.requires_grad_(False))
        self.stock = stock
        self.pretrained = pretrained
        self.hardware = hardware
        self.device: torch.device = stock.device
        self.dtype: torch.dtype = stock.get_input_embeddings().weight.dtype
        self.shape = Shape.of(stock)
        self.sharded = False

        # What the probes find.
        self.windows: Windows | None = None
        self.mixers: Mixers | None = None  # a packed hybrid's blocks other than attention
        self.traits = Traits()

        # An output matrix that is also the embedding is trained under a second name, which the optimiser makes.
        self.output_alias: Tensor | None = None
        self.targets: Any = None  # the matrices that adapters add to
        self.adapted: list[Any] = []  # peft's layers
        self.active: str | None = None  # the adapter that they apply

        # What is saved as it came: weights that neither train nor are exact in `dtype`, and other towers' settings.
        self.unrounded: dict[Tensor, Tensor] = {}
        self.rounded_from: Pretrained | None = None  # the files of frozen weights that loading rounded
        self.processor_files: dict[str, bytes] = {}

    @cached_property
    def body(self) -> Any:
        """The part of the stock model that takes token ids and gives the last hidden states."""
        return body(self.stock)

    @property
    def layer_config(self) -> Any:
        """The config from which the text model's layers take their kind of attention."""
        return self.body.config.get_text_config()

    @cached_property
    def for_peft(self) -> nn.Module:
        """The stock model's parts, without its config. Given that, peft would rewrite a second adapter's targets."""
        parts = nn.Module()
        for name, part in self.stock.named_children():
            parts.add_module(name, part)
        return parts

    def forward(self, work: Callable[[], Result], adapter: str | None) -> Result:
        """Do some work with this adapter. One role's backward pass must end before another's forward pass begins."""
        if adapter != self.active:
            self.activate(adapter)
        return work()

    def activate(self, adapter: str | None) -> None:
        self.active = adapter
        for layer in self.adapted:
            layer.set_adapter(adapter or [])

    def layers(self) -> list[nn.Module]:
        return [layer for layer in text_layers(self.stock) if isinstance(layer, GradientCheckpointingLayer)]

    def recompute_activations(self) -> None:
        """Turn gradient checkpointing on. The stock switch does nothing in `eval()`."""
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
        self.trunk = trunk
        self.head = head
        self.adapter = adapter
        self.micro_tokens = trunk.hardware.micro_tokens
        self.temperature = 1.0  # divides the logits in every pass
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
    def backend(self) -> Backend:
        return self.trunk.backend

    @property
    def windows(self) -> Windows | None:
        return self.trunk.windows

    @property
    def pad_id(self) -> int:
        """What fills a padded row. Only a classifier that pools in its own way reads it."""
        return max(getattr(self.config, "pad_token_id", None) or 0, 0)

    @property
    def takes_our_cache(self) -> bool:
        return self.windows is not None and self.trunk.mixers is None

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities can stand in for a pass's. In bf16 they are some 0.03 a token off."""
        return self.takes_our_cache and self.trunk.dtype == torch.float32

    def forward(self, groups: Sequence[Group], wanted: Wanted, width: int | None = None) -> Outputs:
        """Run one pass. Token results are padded to `width`, by default that of the longest reply."""
        return self.trunk(partial(self._pass, groups, wanted, width), self.adapter)

    def _pass(self, groups: Sequence[Group], wanted: Wanted, width: int | None) -> Outputs:
        tokens = _trained_tokens(groups, width, self.device)
        layout: Packed | Padded
        if self.windows is not None:
            layout = Packed(groups, self.windows, self.backend, self.device, with_last_tokens=wanted == "scores")
        else:
            layout = Padded(groups, self.pad_id, self.device)
        read = layout.last if wanted == "scores" else layout.predictors[tokens.among_replies]
        if isinstance(layout, Packed):
            states = self.hidden(layout.ids, layout.positions, layout, read)
        else:
            states = self.run_padded(layout)

        if wanted == "scores" and self.head is None:  # the stock model has pooled them
            return Outputs(tokens.mask, scores=states.float())
        states = states.flatten(0, 1).index_select(0, read)
        if self.head is not None and wanted == "scores":
            return Outputs(tokens.mask, scores=self.head(states.float()))
        if self.head is not None:
            return Outputs(tokens.mask, values=tokens.scatter(self.head(states.float())[:, 0]))
        output = self.output_layer(self.temperature)
        logp, entropy = token_logprobs(output, states, tokens.ids, with_entropy=wanted == "logp and entropy")
        return Outputs(tokens.mask, logp=tokens.scatter(logp), entropy=tokens.scatter(entropy))

    def hidden(self, ids: Tensor, positions: Tensor, layout: Layout, read: Tensor | None = None) -> Tensor:
        """Return the last layer's states, with attention as the layout has it. Given `read`, only those are right."""
        self.backend.will_read(read)
        if self.trunk.mixers is not None and isinstance(layout, Packed):
            self.trunk.mixers.rows = MixerRows(layout.paths, ids.shape[1], self.device)
        return self.trunk.body(input_ids=ids, position_ids=positions, use_cache=False, layout=layout)[0]

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """Within the block, the model runs on batches of rows as the stock one does, whatever its layout."""
        config = self.trunk.layer_config
        before = attention_implementation(config)
        set_attention_implementation(config, self.trunk.traits.stock_attention or before)
        self.backend.will_read(None)
        if self.trunk.mixers is not None:
            self.trunk.mixers.rows = None
        try:
            yield
        finally:
            set_attention_implementation(config, before)

    def run_padded(self, layout: Padded) -> Tensor:
        """Return the hidden states if a head or `output_layer` can read them, and otherwise the stock logits."""
        # A causal model never looks at what pads a row on the right, and runs faster with nothing masked.
        mask = torch.ones_like(layout.mask) if self.trunk.traits.is_causal else layout.mask
        inputs = {"input_ids": layout.ids, "attention_mask": mask, "use_cache": False}
        if self.text_pairs and getattr(self.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = layout.token_types
        if self.head is None and not self.trunk.traits.has_plain_output:
            return self.backbone(**inputs).logits
        return self.trunk.body(**inputs)[0]

    def output_layer(self, temperature: float) -> OutputLayer:
        temperature = temperature or 1.0  # greedy sampling needs only the order
        if not self.trunk.traits.has_plain_output:
            return OutputLayer(self.backend, temperature=temperature)
        linear, config = self.backbone.get_output_embeddings(), self.config
        weight = linear.weight if self.trunk.output_alias is None else self.trunk.output_alias
        cap = getattr(config, "final_logit_softcapping", None)
        centred = self.trunk.traits.large_logits and cap is None and weight.dtype != torch.float32
        factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale = factor / (getattr(config, "logits_scaling", None) or 1.0)
        return OutputLayer(self.backend, weight, linear.bias, scale, cap, temperature, centred)


def longest_reply(groups: Sequence[Group]) -> int:
    return max(len(reply.ids) for group in groups for reply in group.replies)


class _TrainedTokens(NamedTuple):
    mask: Tensor  # [replies, tokens]
    in_mask: Tensor  # the index of each in the flattened mask
    among_replies: Tensor  # its index among all the replies' tokens, end to end
    ids: Tensor

    def scatter(self, values: Tensor) -> Tensor:
        """Put a value for each of them in its place in [replies, tokens]."""
        return values.new_zeros(self.mask.numel()).index_copy(0, self.in_mask, values).view(self.mask.shape)


def _trained_tokens(groups: Sequence[Group], width: int | None, device: torch.device) -> _TrainedTokens:
    """Find them from lengths and marks, and never from a token's id."""
    replies = [reply for group in groups for reply in group.replies]
    present = np.arange(width or longest_reply(groups)) < np.array([[len(reply.ids)] for reply in replies])
    trained = present.copy()
    for row, reply in zip(trained, replies, strict=True):
        if reply.trained is not None:
            row[: len(reply.ids)] = reply.trained
    among_replies = np.flatnonzero(trained[present])
    ids = np.array([token for reply in replies for token in reply.ids], dtype=np.int64)[among_replies]
    arrays = trained, np.flatnonzero(trained), among_replies, ids
    return _TrainedTokens(*(torch.from_numpy(array).to(device) for array in arrays))
