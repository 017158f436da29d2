"""A reward model for an architecture that has no sequence classifier in Transformers."""

import copy
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import nn

from align.stored.architecture import body, is_classifier, language_model_class, path_of
from align.stored.reward_head import HEAD_FILE, HEAD_MARK, HEAD_WEIGHT
from align.system.transformers_private import find_file, read_config


class TrunkWithHead(nn.Module):
    """A causal LM's stock trunk, and a linear head that turns its last hidden state into a score.

    It has the methods and the weights' names that a stock classifier would have. So it loads, takes adapters and is
    saved as one is, and its adapter also fits the causal LM that it started from.

    `stock` is what is saved: the trunk or, where `AutoModel` would not load that, the whole language model.
    """

    stock: Any

    def __init__(self, stock: Any) -> None:
        super().__init__()
        vars(self)["stock"] = stock  # not as a submodule, which would give its weights other names
        self.config = stock.config
        self.is_bare = not stock.can_generate()
        trunk = stock if self.is_bare else body(stock)
        self.trunk_path = (stock.base_model_prefix or "model") if self.is_bare else path_of(trunk, stock)
        *parents, name = self.trunk_path.split(".")
        self.base_model_prefix = [*parents, name][0]  # peft asks for it
        holder: nn.Module = self
        for parent in parents:
            holder.add_module(parent, nn.Module())
            holder = holder.get_submodule(parent)
        holder.add_module(name, trunk)
        self.score = nn.utils.skip_init(nn.Linear, 1, 1, bias=False)

    @classmethod
    def from_config(cls, config: Any, trust_remote_code: bool, **options: Any) -> "TrunkWithHead":
        """Its head has no size yet."""
        kind = _saved_class(config, trust_remote_code)
        return cls(kind.from_config(config, trust_remote_code=trust_remote_code, **options))

    @classmethod
    def from_pretrained(
        cls, source: str, trust_remote_code: bool, **options: Any
    ) -> tuple["TrunkWithHead", dict[str, Any]]:
        """Load a saved reward model or a language model. Also returns Transformers' report of what was missing.

        If it had no head, that has no size until `size_new_head`.
        """
        config = read_config(source, trust_remote_code)
        kind = _saved_class(config, trust_remote_code)
        if not is_classifier(config) and (whole := language_model_class(config)) is not None:
            stock, report = whole.from_pretrained(source, trust_remote_code=trust_remote_code, **options)
        else:
            stock, report = kind.from_pretrained(source, trust_remote_code=trust_remote_code, **options)
        model = cls(body(stock) if kind is transformers.AutoModel else stock)
        file = find_file(source, HEAD_FILE) if getattr(config, HEAD_MARK, False) else None
        if file is None:
            report["missing_keys"] = {*report["missing_keys"], HEAD_WEIGHT}
        else:
            head = safetensors.torch.load_file(file)[HEAD_WEIGHT]
            model.score = nn.Linear(head.shape[1], 1, bias=False)
            model.score.load_state_dict({"weight": head})
        return model, report

    @torch.no_grad()
    def size_new_head(self) -> None:
        ids = torch.zeros(1, 2, dtype=torch.long, device=self.device)
        self.score = nn.Linear(self.base_model(input_ids=ids, use_cache=False)[0].shape[-1], 1, bias=False)

    @property
    def base_model(self) -> Any:
        return self.get_submodule(self.trunk_path)

    @property
    def device(self) -> torch.device:
        return self.base_model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.base_model.dtype

    def get_input_embeddings(self) -> nn.Module:
        return self.stock.get_input_embeddings()

    def get_output_embeddings(self) -> None:
        return None

    def can_generate(self) -> bool:
        return False


def saved_model(stock: Any) -> Any:
    """Return the Transformers model whose files hold these weights."""
    return stock.stock if isinstance(stock, TrunkWithHead) else stock


def _saved_class(config: Any, trusted: bool) -> Any:
    """Return `AutoModel` if that gives the language model's trunk, and otherwise the language model's own class."""
    kind = language_model_class(config)
    if kind is None:
        return transformers.AutoModel
    with torch.device("meta"):
        whole = kind.from_config(copy.deepcopy(config), trust_remote_code=trusted)
    trunk = body(whole)
    has_pooler = hasattr(trunk, "pooler")  # which `AutoModel` would add, and a language model does not have
    is_auto_model = transformers.MODEL_MAPPING.get(type(config), None) is type(trunk) and not has_pooler
    is_auto_model |= getattr(config, "auto_map", {}).get("AutoModel", "").endswith(f".{type(trunk).__name__}")
    has_usual_path = path_of(trunk, whole) == (trunk.base_model_prefix or "model")
    return transformers.AutoModel if is_auto_model and has_usual_path else kind
