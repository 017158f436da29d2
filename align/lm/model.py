"""A model in one role: a policy that gives log-probabilities, or a scorer that gives scores and values."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from align.lm.logprobs import OutputLayer, token_logprobs
from align.lm.packed import Packed
from align.lm.padded import Padded
from align.records import Group

Wanted = Literal["logp", "logp and entropy", "values", "scores"]


@dataclass(frozen=True)
class Outputs:
    """Results in fp32, zero where `mask` is False. What was not wanted is empty."""

    mask: Tensor  # [replies, tokens]: the trained tokens
    logp: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]
    entropy: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]
    values: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, tokens]: the state before each token
    scores: Tensor = field(default_factory=lambda: torch.empty(0))  # [replies, labels]


class Model(nn.Module):
    """A stock Transformers model, and the head that reads it.

    `head` is the fp32 layer from hidden states to scores. A policy has none, and nor has a classifier that pools in
    its own way. `windows` holds each layer's attention window, or is None when the model needs the padded layout.
    """

    def __init__(self, backbone: Any, head: nn.Linear | None, micro_tokens: int) -> None:
        super().__init__()
        self.backbone, self.head, self.micro_tokens = backbone, head, micro_tokens
        self.windows: tuple[int | None, ...] | None = None
        self.temperature = 1.0
        self.eval()  # dropout is off for good: what is scored must be what was sampled

    @property
    def config(self) -> Any:
        return self.backbone.config.get_text_config()

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities can stand in for a pass's. In bf16 they are some 0.03 a token off."""
        return self.windows is not None and self.backbone.dtype == torch.float32

    def forward(self, groups: Sequence[Group], wanted: Wanted, width: int | None = None) -> Outputs:
        """One pass. Token results are padded to `width`, by default that of the longest reply."""
        mask, present, targets = _reply_tokens(groups, width, self.device)
        layout: Packed | Padded
        if self.windows is not None:
            layout = Packed(groups, self.windows, self.device, whole=wanted == "scores")
            states = self.hidden(layout.ids, layout.positions, layout)[0]
        else:
            layout = Padded(groups, getattr(self.config, "pad_token_id", None) or 0, self.device)
            if self.head is not None:
                states = self.backbone.base_model(input_ids=layout.ids, attention_mask=layout.mask)[0].flatten(0, 1)
            else:
                states = self.backbone(input_ids=layout.ids, attention_mask=layout.mask).logits
                if wanted == "scores":
                    return Outputs(mask, scores=states.float())
                states = states.flatten(0, 1)

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(mask.shape).masked_scatter(present, values).masked_fill(~mask, 0.0)

        states = states.index_select(0, layout.last if wanted == "scores" else layout.before)
        if self.head is None:
            logp, entropy = token_logprobs(self.output_layer(), states, targets, wanted == "logp and entropy")
            return Outputs(mask, logp=spread(logp), entropy=spread(entropy))
        scores = self.head(states.float())
        return Outputs(mask, scores=scores) if wanted == "scores" else Outputs(mask, values=spread(scores[:, 0]))

    def hidden(self, ids: Tensor, positions: Tensor, layout: object) -> Tensor:
        return self.backbone.base_model(input_ids=ids, position_ids=positions, use_cache=False, layout=layout)[0]

    def output_layer(self, centred: bool = True) -> OutputLayer:
        temperature = self.temperature or 1.0  # greedy sampling needs only the order
        if self.windows is None:
            return OutputLayer(temperature=temperature)
        linear, config = self.backbone.get_output_embeddings(), self.config
        weight, cap = linear.weight, getattr(config, "final_logit_softcapping", None)
        if centred and cap is None and weight.dtype != torch.float32:
            # Softmax ignores a shift, and bf16 is precise only near zero: GPT-2's logits sit near -100.
            weight = weight - weight.detach().mean(0, dtype=torch.float32).to(weight.dtype)
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return OutputLayer(weight, linear.bias, scale, cap, temperature)

    def lower(self, dtype: torch.dtype) -> None:
        """Round the weights, and the tables that are made at load. Scalar heads and rotary frequencies stay in fp32."""
        stored, head = self.backbone.state_dict().keys(), set(self.head.parameters() if self.head else ())
        tables = [table for name, table in self.backbone.named_buffers() if name not in stored and "freq" not in name]
        for tensor in (*self.backbone.parameters(), *tables):
            if tensor.is_floating_point() and tensor not in head:
                tensor.data = tensor.data.to(dtype)

    def frozen_copy(self, dtype: torch.dtype) -> "Model":
        frozen = copy.deepcopy(self).requires_grad_(False)
        frozen.lower(dtype)
        return frozen

    def as_critic(self, scale: float = 1.0) -> "Model":
        """A copy with a value head: a scorer's own head divided by `scale`, or else a zero one."""
        backbone = copy.deepcopy(self.backbone.base_model)
        size = (self.head or self.backbone.get_output_embeddings()).weight.shape[1]
        weight = torch.zeros(1, size) if self.head is None else self.head.weight.detach() / scale
        head = nn.Linear(size, 1, device=self.device)
        head.load_state_dict({"weight": weight, "bias": torch.zeros(1)})
        critic = Model(backbone, head, self.micro_tokens).requires_grad_(True)
        critic.windows = self.windows
        return critic


def longest_reply(groups: Sequence[Group]) -> int:
    return max(len(reply.ids) for group in groups for reply in group.replies)


def _reply_tokens(groups: Sequence[Group], width: int | None, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Which cells are trained, which hold a token, and those tokens. All come from lengths, never from a token's id."""
    replies = [reply for group in groups for reply in group.replies]
    present = np.arange(width or longest_reply(groups)) < np.array([[len(reply.ids)] for reply in replies])
    trained = present.copy()
    for row, reply in zip(trained, replies, strict=True):
        if reply.trained is not None:
            row[: len(reply.ids)] = reply.trained
    targets = np.array([token for reply in replies for token in reply.ids], dtype=np.int64)
    return (
        torch.from_numpy(trained).to(device),
        torch.from_numpy(present).to(device),
        torch.from_numpy(targets).to(device),
    )
