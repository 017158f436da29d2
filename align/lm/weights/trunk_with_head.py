"""A reward model for an architecture that has no sequence classifier in Transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from align.stored.reward_head import HEAD_FILE, HEAD_MARK, HEAD_WEIGHT
from align.system.transformers_private import find_file


class TrunkWithHead(nn.Module):
    """A causal LM's stock trunk, and a linear head that turns its last hidden state into a score.

    It has the methods and the weights' names that a stock classifier would have. So it loads, takes adapters and is
    saved as one is, and its adapter also fits the causal LM that it started from.
    """

    def __init__(self, trunk: Any) -> None:
        super().__init__()
        self.config = trunk.config
        self.base_model_prefix: str = trunk.base_model_prefix or "model"
        self.add_module(self.base_model_prefix, trunk)
        self.score = nn.Linear(self.config.get_text_config().hidden_size, 1, bias=False)

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> "TrunkWithHead":
        return cls(transformers.AutoModel.from_config(config, **options))

    @classmethod
    def from_pretrained(cls, source: str, **options: Any) -> tuple["TrunkWithHead", dict[str, Any]]:
        """Load a saved reward model or a language model. Also returns Transformers' report of what was missing."""
        trunk, report = transformers.AutoModel.from_pretrained(source, **options | {"output_loading_info": True})
        model = cls(trunk)
        file = find_file(source, HEAD_FILE) if getattr(trunk.config, HEAD_MARK, False) else None
        if file is None:
            report["missing_keys"] = {*report["missing_keys"], HEAD_WEIGHT}
        else:
            model.score.load_state_dict({"weight": safetensors.torch.load_file(file)[HEAD_WEIGHT]})
        return model, report

    def save_pretrained(self, folder: Path, state_dict: Mapping[str, Tensor]) -> None:
        weights = {name.removeprefix(f"{self.base_model_prefix}."): weight for name, weight in state_dict.items()}
        head = weights.pop(HEAD_WEIGHT)
        self.base_model.save_pretrained(folder, state_dict=weights)
        safetensors.torch.save_file({HEAD_WEIGHT: head.detach().cpu()}, folder / HEAD_FILE)

    @property
    def base_model(self) -> Any:
        return self.get_submodule(self.base_model_prefix)

    @property
    def device(self) -> torch.device:
        return self.base_model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.base_model.dtype

    def num_parameters(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.get_input_embeddings()

    def get_output_embeddings(self) -> None:
        return None

    def can_generate(self) -> bool:
        return False
