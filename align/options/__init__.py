"""Every option, declared once. The command line, recipes, Python keywords and the reference page come from here."""

from collections.abc import Iterator, Mapping

from align import algorithms
from align.options.agents import AgentOptions
from align.options.commands import (
    ChatOptions,
    CheckOptions,
    DataOptions,
    EvalOptions,
    PairsOptions,
    QuickstartOptions,
    ReportOptions,
    RunOptions,
    SampleOptions,
    ScoreOptions,
)
from align.options.recipes import as_recipe, resolve
from align.options.shared import Options
from align.options.training import DPOOptions, GRPOOptions, PPOOptions, RewardOptions, RLOOOptions, SFTOptions


class _Commands(Mapping[str, type[Options]]):
    """Each command's options, in the order of `align --help`. It follows the table of algorithms as that changes."""

    def _now(self) -> dict[str, type[Options]]:
        kinds: list[type[Options]] = [QuickstartOptions, RunOptions, DataOptions]
        kinds += [algorithm.options_class for algorithm in algorithms.TABLE]
        kinds += [PairsOptions, ScoreOptions, SampleOptions, ChatOptions, EvalOptions, ReportOptions]
        kinds += [AgentOptions, CheckOptions]
        return {kind.command: kind for kind in kinds}

    def __getitem__(self, command: str) -> type[Options]:
        return self._now()[command]

    def __iter__(self) -> Iterator[str]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())


COMMANDS = _Commands()

__all__ = [
    "COMMANDS",
    "AgentOptions",
    "ChatOptions",
    "CheckOptions",
    "DPOOptions",
    "DataOptions",
    "EvalOptions",
    "GRPOOptions",
    "PPOOptions",
    "PairsOptions",
    "QuickstartOptions",
    "RLOOOptions",
    "ReportOptions",
    "RewardOptions",
    "RunOptions",
    "SFTOptions",
    "SampleOptions",
    "ScoreOptions",
    "as_recipe",
    "resolve",
]
