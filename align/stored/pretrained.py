"""Finding a Hugging Face model by name, and reading what describes it. No weights are loaded here."""

import copy
import hashlib
import importlib.util
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from align.errors import UserError
from align.options.shared import listed
from align.options.stored import IN_4BIT, SETTINGS_FILE, find_summary, product_folder, stage_of_chain, whereabouts
from align.stored.architecture import has_stock_scorer, is_classifier, language_model_class
from align.stored.load_errors import loading
from align.stored.peft_adapter import SETTINGS, Adapter
from align.stored.reward_head import HEAD_MARK
from align.system.files import file_digest
from align.system.transformers_private import find_file, read_config

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
TOKENIZER_FILE = "tokenizer_config.json"
DEQUANTISED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}  # which Transformers unpacks with torch alone
FOUR_BIT = "bitsandbytes"
MOST_STACKED_ADAPTERS = 16


@dataclass(frozen=True)
class Pretrained:
    name: str  # as the user gave it
    source: str  # a hub name or a model folder
    config: Any
    trusted: bool  # its own Python code may run
    adapter: Adapter | None = None  # if that is what `source` holds
    base: "Pretrained | None" = None  # what the adapter is loaded on

    @classmethod
    def find(cls, name: str, trusted: bool = False, depth: int = 0) -> "Pretrained":
        """Find a model or a peft adapter by its hub name or its folder, or that of a run or a finished chain."""
        source = _source(name)
        failure = "" if Path(source).exists() else "is not a folder here, nor a model that the hub gave us"
        with loading(name, failure):
            adapter = Adapter.find(source)
            if adapter is None:
                return cls(name, source, read_config(source, trusted), trusted)
        if depth == MOST_STACKED_ADAPTERS:
            raise UserError("it leads only to other adapters.")
        try:
            base = cls.find(_base_name(adapter, Path(source)), trusted, depth + 1)
        except UserError as error:
            if depth:
                raise
            raise UserError(f"{name} is an adapter on {adapter.base}, as its {SETTINGS} says, but {error}") from error
        found = cls(name, source, copy.deepcopy(base.config), trusted, adapter, base)
        if adapter.labels:
            found._describe_as_classifier(adapter.labels)
        return found

    def _describe_as_classifier(self, labels: int) -> None:
        """An adapter's head makes a classifier of a language model, with the pad token of its own tokenizer."""
        self.config.num_labels = labels
        if not has_stock_scorer(self.config):
            setattr(self.config, HEAD_MARK, True)
        elif not self.is_classifier:
            self.config.architectures = ["AutoModelForSequenceClassification"]
        if self._holder(TOKENIZER_FILE) is self:
            self.config.get_text_config().pad_token_id = self.tokenizer().pad_token_id

    @property
    def revision(self) -> str:
        """The hub's commit. A folder has none, and is known by its content."""
        if Path(self.source).is_dir():
            return ""
        file = "config.json" if self.adapter is None else SETTINGS
        with loading(self.name):  # the cache keeps a commit's files in a folder of that name
            return Path(transformers.utils.cached_file(self.source, file, local_files_only=True)).parent.name

    @cached_property
    def identity(self) -> str:
        """The hub's commit, or a digest of a folder's weights as they were when this was first asked for."""
        files = sorted(file for suffix in ("safetensors", "bin") for file in Path(self.source).glob(f"*.{suffix}"))
        own = self.revision or hashlib.sha256(b"".join(map(file_digest, files))).hexdigest()
        return own if self.base is None else f"{own} on {self.base.identity}"

    def has_changed(self) -> bool:
        """Whether its name no longer leads to the weights of its `identity`, or to its config."""
        try:
            now = Pretrained.find(self.source, self.trusted)
        except UserError:
            return True
        return now.identity != self.identity or now.config.to_dict() != self.config.to_dict()

    @property
    def is_classifier(self) -> bool:
        return is_classifier(self.config)

    @property
    def scores_with_own_head(self) -> bool:
        """Whether, as a reward model, it is a stock trunk with align's head, for want of a stock classifier."""
        if self.is_classifier:
            return getattr(self.config, HEAD_MARK, False)
        return not has_stock_scorer(self.config) and language_model_class(self.config) is not None

    @property
    def quantisation(self) -> str | None:
        """The method by which its weights are quantised, if they are. Raises unless they can be loaded."""
        configs = self.config, self.config.get_text_config()
        settings = next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None)
        if settings is None:
            return None
        method = settings.get("quant_method") or FOUR_BIT
        if method == FOUR_BIT and not settings.get("load_in_4bit"):
            method += " in 8 bits"
        if method not in (FOUR_BIT, *DEQUANTISED):
            cause = f"is quantised with {method}, which align cannot load"
            if self.base is not None:
                raise UserError(f"{self.name}'s base {self.base.name} {cause}. Name a plain one in its {SETTINGS}.")
            raise UserError(f"{self.name} {cause}. Name the model that it was made from.")
        return method

    @property
    def is_in_4bit(self) -> bool:
        """Whether its weights are stored in 4 bits, or it is an adapter that align trained on such weights."""
        if self.base is None:
            return self.quantisation == FOUR_BIT
        return bool(self.json(SETTINGS_FILE).get(IN_4BIT)) or self.base.is_in_4bit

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

    def empty(self, kind: Any) -> Any:
        """The model as this auto class makes it, with shapes and no weights."""
        if self.base is not None:  # an adapter's own config may have a pad token that the embedding lacks
            return self.base.empty(kind)
        with loading(self.name), torch.device("meta"):
            return kind.from_config(copy.deepcopy(self.config), trust_remote_code=self.trusted)

    def tokenizer(self) -> Any:
        source = self._holder(TOKENIZER_FILE).source
        with loading(self.name, "has no tokenizer that loads"):
            # Mistral's own tokenizer, which is taken if it is installed, has no chat template.
            plain = {"mistral_format": False} if importlib.util.find_spec("mistral_common") else {}
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=self.trusted, **plain)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers makes an empty one when files are missing
            raise UserError(f"{self.name} has no tokenizer files.")
        if not tokenizer.chat_template and self.has_towers:  # then its processor may hold the template
            tokenizer.chat_template = self.json("chat_template.json").get("chat_template")
        return tokenizer

    @property
    def has_towers(self) -> bool:
        """Whether its architecture reads more than text."""
        return type(self.config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING

    def processor_files(self) -> dict[str, bytes]:
        """The files that say how its other towers take their input, by name."""
        found = {name: self._read(name) for name in PROCESSOR_FILES if self.has_towers}
        return {name: content for name, content in found.items() if content is not None}

    def json(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files, or nothing if it has no such file."""
        with loading(self.name, f"has a {name} that cannot be read"):
            content = self._read(name)
            return {} if content is None else dict(json.loads(content))

    def _read(self, name: str) -> bytes | None:
        with loading(self.name, f"has a {name} that cannot be read"):
            found = find_file(self._holder(name).source, name)
            return Path(found).read_bytes() if found else None

    def _holder(self, file: str) -> "Pretrained":
        """Where to look for a file. An adapter takes what it lacks from its base."""
        with loading(self.name):
            return self if self.base is None or find_file(self.source, file) else self.base._holder(file)

    def stop_ids(self) -> set[int]:
        """Every id that the checkpoint says ends a reply."""
        named = (
            getattr(self.config, "eos_token_id", None),
            getattr(self.config.get_text_config(), "eos_token_id", None),
            self.json("generation_config.json").get("eos_token_id"),
        )
        return {token for ids in named for token in listed(ids) if token is not None}


def _base_name(adapter: Adapter, folder: Path) -> str:
    """A run's own adapter finds its base from any working directory, and after both have been moved."""
    run = folder.parent
    summary = find_summary(run) if folder == product_folder(run) else None
    if summary is None or summary["inputs"].get("--model on the hub"):
        return adapter.base
    return whereabouts(summary["options"]["model"], summary, run)[0]


def _source(name: str) -> str:
    """Return the hub name or the folder that holds the files."""
    source = stage_of_chain(name)
    path = Path(source)
    if path.name == "adapter" and all((path.parent / file).is_file() for file in ("recipe.yaml", "model/config.json")):
        path = path.parent  # the run knows its base from any working directory, and whether that has changed
    if any((product_folder(path) / file).is_file() for file in ("config.json", SETTINGS)):
        return str(product_folder(path))
    if (path / "recipe.yaml").is_file():
        raise UserError(f"{name} is a run folder with no language model in it. Has the run finished?")
    if path.exists() and not any((path / file).is_file() for file in ("config.json", SETTINGS)):
        raise UserError(f"{name} is not a model folder or a run folder: it has no config.json.")
    if not path.exists() and (path.is_absolute() or name.startswith(".") or len(path.parts) > 2):
        raise UserError(f"{name}: no such folder.")
    return source
