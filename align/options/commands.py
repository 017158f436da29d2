"""Each command's options. A class's docstring is its command's help."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from align.options.shared import (
    Clipping,
    Commas,
    Engine,
    Functions,
    Judging,
    LanguageTraining,
    Loading,
    Name,
    NameOrFunction,
    Options,
    Place,
    Reading,
    Rendering,
    Sampling,
    Seeded,
    Source,
    Training,
    Writing,
)


class QuickstartOptions(Engine, Training):
    """Run the whole of RLHF on a small model: teach distilgpt2 to write favourable film reviews."""

    command = "quickstart"

    out: Place = Path("runs/quickstart")
    """The run folder. The same command again resumes the run in it."""


class RewardOptions(LanguageTraining):
    """Train a Bradley-Terry reward model on preferences."""

    command = "reward"

    model: Name
    """The model to start from: a hub name, a model folder or a run folder."""
    out: Place = Path("runs/reward")
    """The run folder. The same command again resumes the run in it."""
    steps: int | None = Field(None, ge=1)
    """Optimiser steps. Default: one pass over the data."""
    batch_size: int = Field(8, ge=1)
    """Pairs in a step."""
    eval_size: int = Field(1000, ge=1)
    """Most held-out examples to report on. A quarter as many pick the best step."""


class PPOOptions(Clipping, LanguageTraining, Judging, Sampling):
    """Train a language model against a reward with token-level PPO."""

    command = "ppo"

    out: Place = Path("runs/ppo")
    """The run folder. The same command again resumes the run in it."""
    steps: int = Field(100, ge=1)
    """Rollouts, each with its updates."""
    batch_size: int = Field(16, ge=1)
    """Prompts in a rollout."""
    epochs: int = Field(1, ge=1)
    """Passes over each rollout."""
    minibatches: int = Field(2, ge=1)
    """Optimiser steps in each pass."""
    beta: float = Field(0.05, ge=0)
    """Price of a nat of KL from the starting model, in standard deviations of that model's reward."""
    kl_target: float | None = Field(None, gt=0)
    """Adapt β toward this many nats a reply. Default: β is fixed."""
    max_update_kl: float = Field(0.05, gt=0)
    """Stop a rollout's updates once the policy has moved this many nats a token."""
    value_clip: float | None = Field(0.2, gt=0)
    """How far a value may move on one rollout, or none."""
    cut_off_penalty: float = Field(1.0, ge=0)
    """What a chat reply loses by running out of tokens, in standard deviations of the reward."""
    eval_size: int = Field(64, ge=1)
    """Most held-out replies to report on, up to four to a prompt. Half as many pick the best step."""
    judge: NameOrFunction | None = None
    """A second reward, never trained on. If it falls while --reward rises, the verdict says so."""
    kl_budget: float | None = Field(100.0, gt=0)
    """Stop once a rollout is this many nats a reply from the starting model, or none."""

    @model_validator(mode="after")
    def _beta_can_adapt(self) -> Self:
        if self.kl_target is not None and self.beta == 0:
            raise ValueError("--kl-target scales --beta, so --beta must be above 0")
        return self


class PairsOptions(Writing, Judging, Sampling):
    """Sample replies, and let a judge label them as preference pairs."""

    command = "pairs"

    group_size: int = Field(2, ge=2)
    """Replies to each prompt. Every two that the judge tells apart make a pair."""


class ScoreOptions(Writing, Judging, Reading):
    """Add a reward's raw scores to the rows of a file."""

    command = "score"


class SampleOptions(Writing, Sampling):
    """Sample replies to prompts."""

    command = "sample"

    temperature: float = Field(1.0, ge=0)
    """Divides the logits; 0 takes the likeliest token. Sampling always uses the full distribution."""


class DataOptions(Writing, Loading, Rendering, Reading):
    """Show what align understands of a data file, and what it leaves out."""

    command = "data"

    model: Name | None = None
    """Also show the data as this model would read it, with lengths in its tokens."""
    to: Place | None = None
    """Write the rows to this JSON Lines file, as prompt, chosen and rejected."""


class EvalOptions(Judging, Sampling):
    """Judge a reward model, a policy or an agent on held-out data."""

    command = "eval"

    model: Name
    """A run folder, a model folder or a hub name."""
    data: Source = None
    """What to judge on. Default, and for the run's own training data: the part that the run held out to report on."""
    reward: NameOrFunction | None = None  # type: ignore[assignment]
    """The judge of a policy. Default: the run's reward model. A function must be named here."""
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


class CheckOptions(Functions, Seeded):
    """Test a loss and an advantage on problems whose exact answer is known."""

    command = "check"

    waive: Annotated[list[Property], Commas] = []
    """Properties that may fail, separated by commas."""
    only: Annotated[list[Property], Commas] = []
    """Test only these of gradient, clipping, masking, micro-batches, bandit, gridworld, token-game and cartpole."""
