"""The sizes that memory depends on, read from a model's layers. Configs name them in many ways, or not at all."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from align.lm.layouts.mixers import mixers_in
from align.lm.weights.four_bit import FourBitLinear
from align.stored.architecture import text_layers, text_weights

# Roughly, the numbers that a token keeps for the backward pass, for each unit of width.
ACTIVATIONS = 24  # in a layer
MIXER_ACTIVATIONS = 8  # those of them in its attention, or in the mixer that stands for it
RECURRENCE_ACTIVATIONS = 40  # and in a recurrence besides, by its own width, as Transformers writes it in plain torch
RECURRENT_STATE_BYTES = 128 * 4  # for each unit of that width, in a sampler's cache

_KEYS_OR_VALUES = re.compile(r"(.*\.)?[kv]_proj")
_QUERIES_KEYS_AND_VALUES = re.compile(r"(.*\.)?(qkv_proj|c_attn|query_key_value|Wqkv)")


@dataclass(frozen=True)
class Shape:
    weights: int  # of the text model, with its head
    largest_matrix: int  # weights
    layers: int
    width: int  # of the states between layers
    vocabulary: int
    activations: int  # the numbers that a token keeps for the backward pass
    mixer_activations: int  # those of them in convolutions and recurrences
    cache_numbers: int  # that each token adds to a sampler's cache
    state_bytes: int  # that each row adds to it, however short

    @classmethod
    def of(cls, stock: Any) -> "Shape":
        layers = text_layers(stock)
        sizes = [weight.numel() for weight in text_weights(stock)]
        sizes += [each.in_features * each.out_features for each in stock.modules() if isinstance(each, FourBitLinear)]
        vocabulary, embedding_width = stock.get_input_embeddings().weight.shape
        projections = _linear_layers(layers[0]).values() if layers else ()
        width = next((inputs for inputs, _ in projections), embedding_width)  # the first one reads the states
        mixers = [mixer for layer in layers for mixer in mixers_in(layer)]
        recurrent_width = sum(map(_recurrent_width, mixers))
        return cls(
            weights=sum(sizes),
            largest_matrix=max(sizes),
            layers=max(1, len(layers)),
            width=width,
            vocabulary=vocabulary,
            activations=ACTIVATIONS * max(1, len(layers)) * width + RECURRENCE_ACTIVATIONS * recurrent_width,
            mixer_activations=MIXER_ACTIVATIONS * len(mixers) * width + RECURRENCE_ACTIVATIONS * recurrent_width,
            cache_numbers=_cache_numbers(layers, width) or 2 * width,
            state_bytes=RECURRENT_STATE_BYTES * recurrent_width,
        )


def _linear_layers(block: nn.Module) -> dict[str, tuple[int, int]]:
    """Return the inputs and outputs of each, by its path."""
    sizes = {}
    for name, module in block.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            rows, columns = module.weight.shape
            sizes[name] = (rows, columns) if isinstance(module, Conv1D) else (columns, rows)
    return sizes


def _recurrent_width(mixer: nn.Module) -> int:
    """A recurrence has a rate of decay, which Mamba and its kin call `A_log`. A plain convolution has no such width."""
    is_recurrent = any(name.endswith("A_log") for name, _ in mixer.named_parameters())
    return max((inputs for inputs, _ in _linear_layers(mixer).values()), default=0) if is_recurrent else 0


def _cache_numbers(layers: list[nn.Module], width: int) -> int:
    """Attention with no keys of its own may share another layer's, and is counted as the largest."""
    own = [_keys_and_values(layer, width) for layer in layers]
    largest = max(own, default=0) or 2 * width
    return sum(size or (0 if mixers_in(layer) else largest) for layer, size in zip(layers, own, strict=True))


def _keys_and_values(layer: nn.Module, width: int) -> int:
    outputs = {name: size for name, (_, size) in _linear_layers(layer).items()}
    if apart := [size for name, size in outputs.items() if _KEYS_OR_VALUES.fullmatch(name)]:
        return max(sum(apart), 2 * apart[0])  # the values may be made of the keys
    fused = [size for name, size in outputs.items() if _QUERIES_KEYS_AND_VALUES.fullmatch(name)]
    return max(0, fused[0] - width) if fused else 0
