"""The groups of options that several commands share."""

import json
import os
import re
from collections.abc import Callable
from datetime import date
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    create_model,
    model_validator,
)


def _path_as_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _source(value: Any) -> Any:
    """One name stays a string and several a list. Rows and datasets pass as they are."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, str | os.PathLike) for item in value):
        names = [_path_as_text(item) for item in value]
        return names[0] if len(names) == 1 else names
    return _path_as_text(value)


def listed(value: Any) -> list[Any]:
    """Return an option that takes one thing, several or none as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def is_none(source: Any) -> bool:
    """Return whether this is the word none, which turns an option off."""
    return isinstance(source, str) and source.lower() == "none"


def _one_or_several(value: Any) -> Any:
    items = [_path_as_text(item) for item in listed(value)]
    if not items or not all(isinstance(item, str) or callable(item) for item in items):
        raise ValueError("name a model or a function, or a list of them")
    return items[0] if len(items) == 1 else items


def _iso_date(text: str) -> str:
    return date.fromisoformat(text.strip()).isoformat()


def _line_ends(value: Any) -> Any:
    """A shell passes \\n as two characters."""
    return [str(text).replace("\\n", "\n").replace("\\t", "\t") for text in listed(value)]


def _mapping(value: Any) -> Any:
    """Read a mapping, JSON, or `name=value,name=value`."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return json.loads(value)
    pairs = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(sign for _, sign, _ in pairs):
        raise ValueError("write name=value,name=value or a JSON object")
    return {name.strip(): text.strip() for name, _, text in pairs}


def _typed_values(options: dict[str, Any]) -> dict[str, Any]:
    """Convert numbers and truth values that were typed as text. To a template, the text "false" would be true."""
    words = {"true": True, "false": False, "none": None, "null": None}

    def typed(text: str) -> Any:
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text, re.IGNORECASE):
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
        return words.get(text.lower(), text)

    return {name: typed(value) if isinstance(value, str) else value for name, value in options.items()}


Name = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Place = Annotated[Path, BeforeValidator(_path_as_text)]
Source = Annotated[SkipValidation[Any], BeforeValidator(_source)]
Settings = Annotated[dict[str, Any], BeforeValidator(_mapping)]
TypedSettings = Annotated[Settings, AfterValidator(_typed_values)]
Commas = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
Labels = Annotated[list[str], Commas, Field(min_length=2)]
NameOrFunction = Annotated[str | Callable[..., Any], BeforeValidator(_path_as_text)]
Several = Annotated[SkipValidation[Any], BeforeValidator(_one_or_several)]


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    command: ClassVar[str]

    @classmethod
    def title(cls) -> str:
        """Return the words that follow `align` on the command line."""
        return cls.command


class Seeded(Options):
    seed: int = Field(0, ge=0, lt=2**32)
    """Seed of every random draw."""


class Resumable(Options):
    out: Place
    """The run folder. The same command again resumes the run in it."""
    restart: bool = False
    """Discard the run in --out and begin afresh."""


class CheckpointOptions(Seeded, Resumable):
    checkpoint_minutes: float = Field(10.0, ge=0)
    """Minutes between checkpoints."""


class LearnerOptions(CheckpointOptions):
    track: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], Commas] = []
    """Also send metrics to tensorboard, wandb or mlflow, separated by commas."""
    eval_every: int | None = Field(None, ge=1)
    """Steps between the evaluations that pick the best step. Default: a tenth of the run, and not too few."""
    keep_checkpoint: bool = True
    """Keep the last checkpoint once the run has finished, so that it can be extended."""


class RemoteCodeOptions(Options):
    trust_remote_code: bool = False
    """Run the Python code that a model ships. Without this, nothing that is loaded can run code."""


class DeviceOptions(RemoteCodeOptions):
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a CUDA GPU where there is one."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], BeforeValidator(lambda v: str(v).lower())] = "auto"
    """auto takes bf16 where the hardware is fast at it, or else on a GPU fp16. Trained weights keep an fp32 copy."""
    load_in_4bit: bool = False
    """Keep frozen weights in 4 bits (NF4), through bitsandbytes. In training it needs --lora-rank."""
    micro_tokens: int | None = Field(None, ge=1)
    """Tokens in a micro-batch. It sets memory use, not the result. Default: 1024 to 2560; on a GPU, what fits."""
    cuda_graphs: bool = False
    """Replay each decoding step as one CUDA graph. It has been tried on Llama models alone."""


class DatasetOptions(Options):
    data: Source
    """Files, a folder or a hub dataset. NAME:SPLIT picks a split."""
    columns: Settings = {}
    """Name the fields of another layout, as prompt=Q,first=A,second=B,winner=Best. A number is a position, from 1,
    and a dotted path goes into a column. Any other name makes a column for reward functions.
    """
    winner_values: Labels | None = None
    """The winner column's labels for the first reply, the second, and any that mean a tie, as A,B,same."""
    sheet: str | None = None
    """The sheet of a workbook, by name or by position from 1."""
    skip_bad_rows: bool = False
    """Count broken rows and go on without them."""


class TemplateOptions(Options):
    max_length: int | None = Field(None, ge=2)
    """Most tokens in a prompt and its reply. Longer conversations lose their oldest turns."""
    system: str | None = None
    """System message for the conversations that have none."""
    template_options: TypedSettings = {}
    """Variables for the chat template, such as enable_thinking=true."""
    template_date: Annotated[str, AfterValidator(_iso_date)] | None = None
    """The day that a chat template takes for today, as 2027-01-31. Default: the day on which the run began."""


class GenerationOptions(Seeded, DeviceOptions, TemplateOptions):
    model: Name
    """The causal language model: a hub name, a model folder or a run folder."""
    max_new_tokens: int = Field(512, ge=1)
    """Most tokens in a reply."""
    temperature: float = Field(1.0, gt=0)
    """Sampling temperature. Sampling always uses the full distribution."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_line_ends)] = []
    """Strings that end a reply, and are left out of its text. \\n is a line end."""


class SamplingOptions(GenerationOptions, DatasetOptions):
    group_size: int = Field(1, ge=1)
    """Replies to each prompt."""


class WithSettings(Options):
    settings: TypedSettings = {}
    """Values that your functions may ask for by name, as name=value,name=value."""


class RewardSourceOptions(WithSettings, DeviceOptions):
    reward: Several
    """One or more of: a reward model or other sequence classifier, file.py:function, or builtin:NAME."""
    reward_weights: Annotated[
        list[float], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else listed(v))
    ] = []
    """A weight for each reward, separated by commas. Default: 1 each."""
    reward_label: str | None = None
    """The classifier's label whose log-odds are the reward. Default: the second of two."""

    @model_validator(mode="after")
    def _check_reward_weights(self) -> Self:
        count = len(listed(self.reward))
        if self.reward_weights and len(self.reward_weights) != count:
            raise ValueError(f"--reward-weights has {len(self.reward_weights)} numbers, and --reward names {count}")
        return self


class OutputOptions(Options):
    to: Place | None = None
    """The JSON Lines file to write. Without it, the rows go to standard output."""
    overwrite: bool = False
    """Replace --to if it exists."""


class LanguageTraining(LearnerOptions, DeviceOptions, TemplateOptions, DatasetOptions):
    eval_data: Source = None
    """Held-out data, or none. Default: part of --data, picked by a hash of the prompt."""
    eval_fraction: float = Field(0.1, gt=0, lt=1)
    """The share of prompts to hold out when there is no --eval-data."""
    learning_rate: float | None = Field(None, gt=0)
    """Peak learning rate. Default: 5e-5, 10x with LoRA, less above 140M parameters or, in dpo, 1,000 pairs."""
    shuffle: bool = True
    """Shuffle the data in each epoch."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Gradient clipping: the largest norm of a gradient."""
    lora_rank: int | None = Field(None, ge=1)
    """Train a LoRA adapter of this rank in place of the weights. It needs far less memory."""
    max_memory: float | None = Field(None, gt=0)
    """The most GiB that the run may use on its device, in each process. Default: what there is."""
    gradient_checkpointing: bool = False
    """Keep fewer activations, and compute them again in the backward pass. Default: only if memory is short."""
    shard: bool = False
    """Under torchrun, shard weights and optimiser across the processes (FSDP), in place of a copy for each."""
    dry_run: bool = False
    """Print the memory and the disk that the run needs, and stop."""

    @classmethod
    @cache
    def for_command(cls, name: str) -> type[Self]:
        """Return this class, or, for an algorithm that borrows it, one with that command's name and run folder."""
        if getattr(cls, "command", None) == name:
            return cls
        out = Field(Path("runs", name), description=cls.model_fields["out"].description)
        borrowed = create_model(cls.__name__, __base__=cls, __doc__=cls.__doc__, out=(Place, out))
        borrowed.command = name
        return borrowed


class CustomLossOptions(WithSettings):
    loss: NameOrFunction | None = None
    """Your own policy loss, as file.py:function, in place of the clipped surrogate."""
    advantage: NameOrFunction | None = None
    """Your own advantages, as file.py:function, in place of the algorithm's."""


class SurrogateOptions(CustomLossOptions):
    clip: float = Field(0.2, gt=0)
    """PPO's clip range ε: the probability ratio is clipped to between 1 - ε and 1 + ε."""
    entropy_coef: float = Field(0.0, ge=0)
    """Entropy bonus coefficient."""


class ClippedGAEOptions(SurrogateOptions):
    value_coef: float = Field(1.0, ge=0)
    """Value loss coefficient."""
    gamma: float = Field(1.0, ge=0, le=1)
    """Discount factor γ, for each step."""
    lam: float = Field(0.95, ge=0, le=1)
    """GAE's λ."""
