"""`align check`."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from align import checks
from align.options import CheckOptions, resolve
from align.options.commands import Property
from align.system.terminal import say

Outcome = Literal["pass", "FAIL", "waived"]


@dataclass(frozen=True)
class CheckReport:
    outcomes: dict[str, Outcome]  # by property

    @property
    def passed(self) -> bool:
        return "FAIL" not in self.outcomes.values()

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        outcomes = list(self.outcomes.values())
        text = f"{outcomes.count('pass')} of {len(outcomes)} properties hold"
        if "waived" in outcomes:
            text += f", {outcomes.count('waived')} waived"
        if self.passed:
            return f"{text}."
        failed = ",".join(name for name, outcome in self.outcomes.items() if outcome == "FAIL")
        return f"{text}. If your method departs from one on purpose: --waive {failed}"


def check(**given: Any) -> CheckReport:
    """Return a report that is true if every property that is not waived holds. See `align.options.CheckOptions`."""
    options = resolve(CheckOptions, given)
    outcomes: dict[str, Outcome] = {}
    for name in options.only or get_args(Property):
        try:
            detail = getattr(checks, name.replace("-", "_"))(**given)
            outcomes[name] = "pass"
        except AssertionError as failure:
            detail = str(failure)
            outcomes[name] = "waived" if name in options.waive else "FAIL"
        say(f"{outcomes[name]:7}{name:15}{detail}", result=True)
    return CheckReport(outcomes)
