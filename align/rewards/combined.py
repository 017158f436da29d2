"""Several rewards as one weighted sum."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from align import lm
from align.errors import UserError
from align.options import EvalOptions, PairsOptions
from align.options.shared import RewardSourceOptions, listed
from align.records import Example, Response, by_prompt
from align.rewards.calls import Caller, Scored
from align.rewards.function import FunctionReward
from align.rewards.model import ModelReward
from align.rewards.pairwise import PairwiseJudge
from align.stored.pretrained import Pretrained
from align.system.functions import UserFunction, executing_files_once, names_a_function, refuse_unused
from align.system.hardware import Hardware
from align.system.terminal import say


@dataclass(frozen=True)
class Scores:
    """Every list has a finite number for every reply. Where a reward did not apply, a mean stands in."""

    totals: list[float]
    by_token: list[list[float]]  # the part of each total that its tokens earned one by one. It may be empty
    parts: dict[str, list[float]]  # where there are several rewards, each one's own, before its weight
    unscored: frozenset[int] = frozenset()  # the replies to which no reward applied

    def earned(self) -> list[float | None]:
        """Return the totals, with None for a reply to which no reward applied."""
        return [None if row in self.unscored else total for row, total in enumerate(self.totals)]


class Rewards:
    def __init__(self, parts: Sequence[FunctionReward | ModelReward], weights: Sequence[float] | None = None) -> None:
        self.parts = parts
        self.weights = weights or [1.0] * len(parts)
        names = [part.name for part in parts]
        self.names = [f"{name} {place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
        self.functions = [part.function for part in parts if isinstance(part, FunctionReward)]
        self.scorers = [part for part in parts if isinstance(part, ModelReward)]
        self.revision = "".join(scorer.pretrained.revision for scorer in self.scorers)
        self._call_functions = Caller([part for part in parts if isinstance(part, FunctionReward)])
        self._told_of_unscored = False

    @property
    def sole_scorer(self) -> ModelReward | None:
        """The model whose very scores these are, if there is one."""
        return self.scorers[0] if self.scorers and list(self.weights) == [1.0] else None

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse, before any long work, the rows that one of them cannot score."""
        for part in self.parts:
            part.check(examples)

    def __call__(self, responses: Sequence[Response]) -> Scores:
        of_functions = self._call_functions(responses)
        totals: list[float | None] = [None] * len(responses)
        by_token = [list[float]() for _ in responses]
        parts: dict[str, list[float | None]] = {}
        for name, part, weight in zip(self.names, self.parts, self.weights, strict=True):
            if isinstance(part, FunctionReward):
                found = of_functions[part]
            else:
                found = [Scored(score, {}) for score in part(responses)]
            own = [sum(score) if isinstance(score, list) else score for score, _ in found]
            for row, ((score, _), total) in enumerate(zip(found, own, strict=True)):
                if total is not None:
                    totals[row] = (totals[row] or 0.0) + weight * total
                if isinstance(score, list):
                    by_token[row] = [a + weight * b for a, b in zip_longest(by_token[row], score, fillvalue=0.0)]
            if len(self.parts) > 1:
                parts[f"reward/{name}"] = own
            for metric in dict.fromkeys(metric for each in found for metric in each.metrics):
                parts[f"reward/{name}/{metric}"] = [each.metrics.get(metric) for each in found]
        unscored = frozenset(row for row, total in enumerate(totals) if total is None)
        if unscored and not self._told_of_unscored:
            self._told_of_unscored = True
            say(
                f"No reward applies to a reply to {responses[min(unscored)].example.place}. Such replies have no score."
            )
        applied = {name: _filled(own) for name, own in parts.items() if any(each is not None for each in own)}
        return Scores(_without_advantage(totals, responses), by_token, applied, unscored)


def _filled(scores: Sequence[float | None], otherwise: float = 0.0) -> list[float]:
    """Each None becomes the mean of the numbers, which leaves that mean as it is, or `otherwise` if there are none."""
    numbers = [score for score in scores if score is not None]
    mean = statistics.mean(numbers) if numbers else otherwise  # exact, so that equal scores stay equal
    return [mean if score is None else score for score in scores]


def _without_advantage(totals: Sequence[float | None], responses: Sequence[Response]) -> list[float]:
    """A reply without a score gets its group's mean, or else the batch's, and so is neither favoured nor punished."""
    in_the_batch = _filled(totals)
    filled: list[float] = []
    for group in by_prompt(responses):
        start = len(filled)
        filled += _filled(totals[start : start + len(group)], otherwise=in_the_batch[start])
    return filled


@executing_files_once()
def load_judges(
    options: RewardSourceOptions,
    hardware: Hardware,
    examples: Sequence[Example],
    functions: Sequence[UserFunction] = (),
    trunk: lm.Trunk | None = None,
) -> dict[str, Rewards]:
    """Load whichever of --reward and --judge are given, and check them against the examples.

    `functions` are the user's others, which share --settings. A reward model that is an adapter on `trunk` runs on it.
    """

    def load(name: Any, label: str | None) -> FunctionReward | ModelReward:
        if names_a_function(name):
            return FunctionReward(name, options.settings, getattr(options, "steps", None) or 1)
        pretrained = Pretrained.find(name, options.trust_remote_code)
        return ModelReward(pretrained, label, hardware, trunk, getattr(options, "template_date", None))

    judges = {}
    if parts := [load(name, options.reward_label) for name in listed(options.reward)]:
        judges["reward"] = Rewards(parts, options.reward_weights)
    if options.reward_label is not None and not any(isinstance(part, ModelReward) and part.labelled for part in parts):
        raise UserError("--reward-label is for a classifier with several labels, and no --reward is one.")
    if (judge := getattr(options, "judge", None)) is not None:
        judges["judge"] = Rewards([load(judge, None)])
    refuse_unused(options.settings, [*functions, *(each for judge in judges.values() for each in judge.functions)])
    for judge in judges.values():
        judge.check(examples)
    return judges


def load_any_judges(
    options: EvalOptions | PairsOptions, hardware: Hardware, examples: Sequence[Example]
) -> dict[str, Rewards | PairwiseJudge]:
    """As `load_judges`, but --judge may also be a chat model."""
    if isinstance(options.judge, str) and not names_a_function(options.judge):
        pretrained = Pretrained.find(options.judge, options.trust_remote_code)
        if not pretrained.is_classifier:
            others = load_judges(options.model_copy(update={"judge": None}), hardware, examples)
            return {**others, "judge": PairwiseJudge(pretrained, hardware)}
    return {**load_judges(options, hardware, examples)}
