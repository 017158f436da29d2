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
        failed = ",".join(name for name, outcome in self.outcomes.items() if outcome == "FAIL")
        passes, waived = (list(self.outcomes.values()).count(outcome) for outcome in ("pass", "waived"))
        counts = f"{passes} of {len(self.outcomes)} properties hold" + f", {waived} waived" * bool(waived)
        return f"{counts}." + (f" If your method departs from one on purpose: --waive {failed}" if failed else "")


def check(**given: Any) -> CheckReport:
    """The report is true if every property that is not waived holds. See `align.options.CheckOptions`."""
    options = resolve(CheckOptions, given)
    outcomes: dict[str, Outcome] = {}
    for name in options.only or get_args(Property):
        try:
            outcomes[name], detail = "pass", getattr(checks, name.replace("-", "_"))(**given)
        except AssertionError as failure:
            outcomes[name], detail = "waived" if name in options.waive else "FAIL", str(failure)
        say(f"{outcomes[name]:7}{name:15}{detail}", result=True)
    return CheckReport(outcomes)
