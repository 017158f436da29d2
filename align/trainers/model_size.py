"""The sizes of a model's parts, from its config alone."""

from dataclasses import dataclass

import transformers

from align.lm.shape import Shape
from align.lm.weights import four_bit
from align.lm.weights.targets import find_targets
from align.lm.weights.trunk_with_head import TrunkWithHead
from align.stored.architecture import language_model_class, text_weights
from align.stored.load_errors import loading
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware


@dataclass(frozen=True)
class ModelSize:
    shape: Shape
    head_weights: int  # those of its weights in an untied output matrix, which a scorer or critic does without
    tower_weights: int  # those outside the text model, which never train
    quantisable_weights: int
    largest_quantisable: int  # weights in one matrix
    stacked_weights: int  # those of experts, which Transformers puts together in the host's memory as it loads them
    lora_weights_per_rank: int
    context: int

    @classmethod
    def of(cls, pretrained: Pretrained) -> "ModelSize":
        _ = pretrained.quantisation  # refuses weights that cannot be loaded
        kind = language_model_class(pretrained.config)
        if pretrained.is_classifier or pretrained.config.is_encoder_decoder or kind is None:
            kind = TrunkWithHead if pretrained.scores_with_own_head else transformers.AutoModel
        stock = pretrained.empty(kind)
        with loading(pretrained.name, "is not a model of text"):
            shape = Shape.of(stock)
            output = getattr(stock.get_output_embeddings(), "weight", None)
            is_untied = output is not None and output is not stock.get_input_embeddings().weight
            quantisable = [stock.get_submodule(path).weight.numel() for path in four_bit.layers_to_quantise(stock)]
            return cls(
                shape,
                head_weights=output.numel() if output is not None and is_untied else 0,
                tower_weights=sum(weight.numel() for weight in stock.parameters()) - shape.weights,
                quantisable_weights=sum(quantisable),
                largest_quantisable=max(quantisable, default=0),
                stacked_weights=sum(weight.numel() for weight in text_weights(stock) if weight.ndim == 3),
                lora_weights_per_rank=find_targets(stock).weights_per_rank,
                context=pretrained.context or 2**20,
            )

    @property
    def weights(self) -> int:
        return self.shape.weights + self.tower_weights

    @property
    def embedding_weights(self) -> int:
        return self.shape.vocabulary * self.shape.width

    def frozen_bytes(self, hardware: Hardware, with_head: bool = True) -> float:
        quantised = self.quantisable_weights if hardware.in_4bit else 0
        plain = self.weights - quantised - (0 if with_head else self.head_weights)
        return quantised * four_bit.BYTES_PER_WEIGHT + plain * hardware.dtype.itemsize
