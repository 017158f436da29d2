"""Finding a Hugging Face model by name, and reading what describes it. No weights are loaded here."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from align.errors import UserError, first_line
from align.options.shared import listed
from align.options.stored import stage_of_chain
from align.stored.reward_head import HEAD_MARK
from align.system.files import file_digest
from align.system.transformers_private import find_file


@dataclass(frozen=True)
class Pretrained:
    name: str  # as the user gave it
    source: str  # a hub name or a model folder
    config: Any
    trusted: bool  # its own Python code may run

    @classmethod
    def find(cls, name: str, trusted: bool = False) -> "Pretrained":
        """Find a model by its hub name, or by the folder of a model, a run or a finished chain."""
        source = stage_of_chain(name)
        path = Path(source)
        if (path / "model" / "config.json").is_file():
            source = str(path / "model")
        elif (path / "recipe.yaml").is_file():
            raise UserError(f"{name} is a run folder with no language model in it. Has the run finished?")
        elif (path / "adapter_config.json").is_file():
            raise UserError(f"{name} is an adapter alone. Name its run folder, or merge it with peft first.")
        elif path.exists() and not (path / "config.json").is_file():
            raise UserError(f"{name} is not a model folder or a run folder: it has no config.json.")
        elif not path.exists() and (path.is_absolute() or name.startswith(".") or len(path.parts) > 2):
            raise UserError(f"{name}: no such folder.")
        failure = "" if path.exists() else "is not a folder here, nor a model that the hub gave us"
        with loading(name, failure):
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trusted)
        return cls(name, source, config, trusted)

    @property
    def revision(self) -> str:
        """The hub's commit. A folder has none, and is known by its content."""
        if Path(self.source).is_dir():
            return ""
        with loading(self.name):  # the cache keeps a commit's files in a folder of that name
            return Path(transformers.utils.cached_file(self.source, "config.json", local_files_only=True)).parent.name

    @cached_property
    def identity(self) -> str:
        """The hub's commit, or a digest of a folder's weights as they were when this was first asked for."""
        files = sorted(file for suffix in ("safetensors", "bin") for file in Path(self.source).glob(f"*.{suffix}"))
        return self.revision or hashlib.sha256(b"".join(map(file_digest, files))).hexdigest()

    def has_changed(self) -> bool:
        """Whether its name no longer leads to the weights of its `identity`, or to its config."""
        try:
            now = Pretrained.find(self.source, self.trusted)
        except UserError:
            return True
        return now.identity != self.identity or now.config.to_dict() != self.config.to_dict()

    @property
    def is_classifier(self) -> bool:
        """Whether it gives scores: it is a stock sequence classifier, or a trunk with align's head."""
        is_stock = any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())
        return is_stock or getattr(self.config, HEAD_MARK, False)

    @property
    def scores_with_own_head(self) -> bool:
        """Whether, as a reward model, it is a stock trunk with align's head, for want of a stock classifier."""
        if self.is_classifier:
            return getattr(self.config, HEAD_MARK, False)
        if self._has_class(
            "AutoModelForSequenceClassification", transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        ):
            return False
        return self._has_class("AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING)

    def _has_class(self, auto_class: str, stock_classes: Any) -> bool:
        """Whether Transformers, or the model's own code, has a class of this kind for its architecture."""
        return type(self.config) in stock_classes or auto_class in getattr(self.config, "auto_map", {})

    @property
    def context(self) -> int | None:
        """The most tokens that the model can read, where it has a limit."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("dynamic", "longrope") and "original_max_position_embeddings" in rope:
            return rope["original_max_position_embeddings"]  # beyond it, a row's result would depend on its batch
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return limit if limit and limit > 0 else None

    def usable_context(self, tokenizer: Any) -> int:
        """The context, or the tokenizer's limit. RoBERTa's config counts two positions that no token can have."""
        limit = tokenizer.model_max_length
        context = self.context or limit
        return int(limit if 0 < context - limit <= 2 else context)

    def count_weights(self, as_scorer: bool) -> int:
        """How many weights it has as a language model, or as a reward model."""
        config = copy.deepcopy(self.config)
        kind = transformers.AutoModelForCausalLM
        own_head = 0
        if as_scorer and self.scores_with_own_head:
            kind = transformers.AutoModel
            own_head = config.get_text_config().hidden_size
        elif as_scorer:
            kind = transformers.AutoModelForSequenceClassification
            config.num_labels = 1
        with loading(self.name), torch.device("meta"):
            return int(kind.from_config(config, trust_remote_code=self.trusted).num_parameters()) + own_head

    def tokenizer(self) -> Any:
        with loading(self.name, "has no tokenizer that loads"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.source, trust_remote_code=self.trusted)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers makes an empty one when files are missing
            raise UserError(f"{self.name} has no tokenizer files.")
        return tokenizer

    def json(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files, or nothing if it has no such file."""
        with loading(self.name, f"has a {name} that cannot be read"):
            found = find_file(self.source, name)
            return dict(json.loads(Path(found).read_bytes())) if found else {}

    def stop_ids(self) -> set[int]:
        """Every id that the checkpoint says ends a reply."""
        named = (
            getattr(self.config.get_text_config(), "eos_token_id", None),
            self.json("generation_config.json").get("eos_token_id"),
        )
        return {token for ids in named for token in listed(ids) if token is not None}


@contextmanager
def loading(name: str, failure: str = "") -> Iterator[None]:
    """Turn what Transformers raises on a bad name or file into one message."""
    try:
        with quietly():
            yield
    except UserError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs its own Python code to load. If you trust it: --trust-remote-code."
            ) from error
        raise UserError(f"{name} {failure or 'cannot be loaded'}: {first_line(error)}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Silence Transformers' progress bars and load reports. We check what they would warn of."""
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    previous = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(previous)
