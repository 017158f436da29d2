"""Each command's options. A class's docstring is its command's help."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from align.options.shared import (
    CheckpointOptions,
    Commas,
    CustomLossOptions,
    DatasetOptions,
    DeviceOptions,
    GenerationOptions,
    Name,
    NameOrFunction,
    Options,
    OutputOptions,
    Place,
    RemoteCodeOptions,
    Resumable,
    RewardSourceOptions,
    SamplingOptions,
    Seeded,
    Several,
    Source,
    TemplateOptions,
)


class QuickstartOptions(DeviceOptions, CheckpointOptions):
    """Run the whole of RLHF on a small model: teach distilgpt2 to write favourable film reviews."""

    command = "quickstart"

    out: Place = Path("runs/quickstart")
    """The run folder. The same command again resumes the run in it."""


class RunOptions(Resumable):
    """Run a recipe: a YAML file or the name of a shipped one, with one stage or a chain of them."""

    command = "run"

    stages: dict[str, dict[str, Any]]
    """Each stage's options, by its name."""


class PairsOptions(OutputOptions, RewardSourceOptions, SamplingOptions):
    """Sample replies, and let a reward or a judge label them as preference pairs."""

    command = "pairs"

    reward: Several | None = None
    """One or more of: a reward model or other sequence classifier, file.py:function, or builtin:NAME."""
    judge: NameOrFunction | None = None
    """In place of --reward, a chat model that is asked which of two replies is better, in both orders."""
    group_size: int = Field(2, ge=2)
    """Replies to each prompt. Every two that are told apart make a pair."""

    @model_validator(mode="after")
    def _one_labeller(self) -> Self:
        if (self.reward is None) == (self.judge is None):
            raise ValueError("name what labels the pairs with --reward or with --judge, and not both")
        return self


class ScoreOptions(OutputOptions, RewardSourceOptions, DatasetOptions):
    """Add a reward's raw scores to the rows of a file."""

    command = "score"


class SampleOptions(OutputOptions, RewardSourceOptions, SamplingOptions):
    """Sample replies to prompts."""

    command = "sample"

    temperature: float = Field(1.0, ge=0)
    """Sampling temperature; 0 is greedy decoding. Sampling always uses the full distribution."""
    best_of: int = Field(1, ge=1)
    """Sample this many for each reply, and keep the one that --reward scores highest."""
    reward: Several | None = None
    """Adds each reply's score, and picks for --best-of."""

    @model_validator(mode="after")
    def _something_picks(self) -> Self:
        if self.best_of > 1 and self.reward is None:
            raise ValueError("--best-of needs a --reward to pick by")
        return self


class ChatOptions(GenerationOptions):
    """Talk to a model. /new starts afresh, and /quit or the end of input leaves."""

    command = "chat"

    temperature: float = Field(0.7, ge=0)
    """Sampling temperature; 0 is greedy decoding. Sampling always uses the full distribution."""


class DataOptions(OutputOptions, RemoteCodeOptions, TemplateOptions, DatasetOptions):
    """Show what align understands of a data file, and what it leaves out."""

    command = "data"

    model: Name | None = None
    """Also show the data as this model would read it, with lengths in its tokens."""
    to: Place | None = None
    """Write the rows to this JSON Lines file, as prompt, chosen and rejected, or as prompt and completion."""
    all_turns: bool = True
    """Show demonstrations as sft trains on them with this option: every assistant's turn, or only the last."""


class EvalOptions(RewardSourceOptions, SamplingOptions):
    """Judge a reward model, a policy or an agent on held-out data."""

    command = "eval"

    model: Name
    """A run folder, a model folder or a hub name."""
    data: Source = None
    """What to judge on. Default, and for the run's own training data: the part that the run held out to report on."""
    reward: Several | None = None
    """What scores a policy's replies. Default: the run's reward. A function of your own must be named here."""
    judge: NameOrFunction | None = None
    """A second reward, or a chat model that is asked which of two replies is better, in both orders."""
    reference: Name | None = None
    """The model that a policy is compared with. Default: the one that its run started from."""
    eval_size: int | None = Field(None, ge=1)
    """Most examples, or replies. Default: 1000 examples, or 256 replies."""
    to: Place | None = None
    """Write the figures to this JSON file."""
    episodes: int = Field(100, ge=1)
    """An agent's episodes to average over."""
    env: str | None = None
    """An agent's environment. Default: its run's, unless that names a module to import."""
    gif: Place | None = None
    """Save one of an agent's episodes to this GIF file."""
    picture: Place | None = None
    """Draw a GridWorld agent's values and policy to this PNG file."""
    overwrite: bool = False
    """Replace --to, --gif and --picture if they exist."""


class ReportOptions(Options):
    """Make the page for one run, or one that overlays several."""

    command = "report"

    runs: Annotated[list[Place], Field(min_length=1)]
    """Run folders."""
    to: Place | None = None
    """The page. Default: report.html in the run folder or, for several runs, here."""
    overwrite: bool = False
    """Replace --to even if it is not one of align's pages."""


Property = Literal["gradient", "clipping", "masking", "micro-batches", "bandit", "gridworld", "token-game", "cartpole"]


class CheckOptions(CustomLossOptions, Seeded):
    """Test a loss and an advantage on problems whose exact answer is known."""

    command = "check"

    waive: Annotated[list[Property], Commas] = []
    """Properties that may fail, separated by commas."""
    only: Annotated[list[Property], Commas] = []
    """Test only these of gradient, clipping, masking, micro-batches, bandit, gridworld, token-game and cartpole."""
