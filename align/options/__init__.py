"""Every option, declared once. The command line, recipes, Python keywords and the reference page come from here."""

from align.options.agents import AgentOptions
from align.options.commands import (
    CheckOptions,
    DataOptions,
    EvalOptions,
    PairsOptions,
    PPOOptions,
    QuickstartOptions,
    ReportOptions,
    RewardOptions,
    SampleOptions,
    ScoreOptions,
)
from align.options.recipes import as_recipe, resolve
from align.options.shared import Options

_KINDS: tuple[type[Options], ...] = (
    QuickstartOptions, DataOptions, RewardOptions, PPOOptions, PairsOptions, ScoreOptions, SampleOptions,
    AgentOptions, EvalOptions, ReportOptions, CheckOptions,
)  # fmt: skip
COMMANDS = {kind.command: kind for kind in _KINDS}

__all__ = [
    "COMMANDS",
    "AgentOptions",
    "CheckOptions",
    "DataOptions",
    "EvalOptions",
    "PPOOptions",
    "PairsOptions",
    "QuickstartOptions",
    "ReportOptions",
    "RewardOptions",
    "SampleOptions",
    "ScoreOptions",
    "as_recipe",
    "resolve",
]
