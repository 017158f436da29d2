"""The account of every row that is not used: broken ones, which stop a run, and sound ones that are left out."""

from collections import defaultdict
from itertools import groupby

from align.errors import UserError
from align.system.terminal import say

Places = list[tuple[str, int]]  # file and row

LISTED = 200  # broken rows named for each cause, and causes named in all
NOTED = 8  # rows named for each reason to leave a sound row out


class BadRow(Exception):
    """A row is broken. The message is the cause."""


class Unusable(Exception):
    """A row is sound, but cannot be used. The message is the reason."""


class SkippedRows:
    """Collects the rows that are broken or left out, by cause."""

    def __init__(self, skip_bad_rows: bool = False) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.broken: dict[str, Places] = defaultdict(list)
        self.left_out: dict[str, Places] = defaultdict(list)

    def add(self, problem: BadRow | Unusable, file: str, row: int) -> None:
        by_cause = self.broken if isinstance(problem, BadRow) else self.left_out
        by_cause[str(problem)].append((file, row))

    def check(self, hint: str = "Mend the data, or go on without them: --skip-bad-rows.") -> None:
        """Stop on the broken rows, all at once, unless they may be skipped."""
        if self.broken and not self.skip_bad_rows:
            lines = [f"  {name_rows(places, LISTED)}: {cause}" for cause, places in list(self.broken.items())[:LISTED]]
            if len(self.broken) > LISTED:
                lines.append(f"  and {len(self.broken) - LISTED:,} more causes")
            count = plural(sum(map(len, self.broken.values())), "broken row")
            raise UserError("\n".join([f"{count}:", *lines, hint]))

    def report(self) -> None:
        """Stop on broken rows as `check` does, and then print what is left out."""
        self.check()
        for line in self.lines():
            say(f"Left out {line}")

    def reasons(self) -> dict[str, Places]:
        return {f"broken: {cause}": places for cause, places in self.broken.items()} | self.left_out

    def counts(self) -> dict[str, int]:
        return {reason: len(places) for reason, places in self.reasons().items()}

    def lines(self) -> list[str]:
        return [
            f"{plural(len(places), 'row')}, {reason} ({name_rows(places, NOTED)})"
            for reason, places in self.reasons().items()
        ]


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def name_rows(places: Places, most: int, with_files: bool = True) -> str:
    """List the first `most` rows, as in "a.csv, rows 2, 5; b.csv, row 3 and 7 more"."""
    parts = []
    for file, in_file in groupby(places[:most], key=lambda place: place[0]):
        numbers = [str(row) for _, row in in_file]
        noun = "row" if len(numbers) == 1 else "rows"
        rows = f"{noun} {', '.join(numbers)}"
        parts.append(f"{file}, {rows}" if with_files else rows)
    listing = "; ".join(parts)
    if len(places) > most:
        listing += f" and {len(places) - most:,} more"
    return listing
