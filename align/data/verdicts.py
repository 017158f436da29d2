"""From what a row says about its replies to preferences between them. Which side won is never guessed."""

import math
from itertools import combinations
from typing import Any

from align.data.columns import column_name
from align.data.layouts import Layout, Row
from align.data.ledger import BadRow
from align.records import Preference

FIRST, SECOND, TIE = 1.0, 0.0, 0.5  # the probability that the first reply is better

_WORDS = {
    **dict.fromkeys(("first", "model_a", "left"), FIRST),
    **dict.fromkeys(("second", "model_b", "right"), SECOND),
    **dict.fromkeys(("tie", "tied", "tie_bothbad", "both_bad", "both", "neither", "equal", "draw", "same"), TIE),
}


class AmbiguousWinner(Exception):
    """A number in a winner column that could mean either side. Skipping its row would misread the others."""


def number(value: Any, column: str) -> float:
    if value is None or value == "":
        raise BadRow(f"it has no {column}")
    try:
        result = float(value.replace(",", ".").replace("−", "-") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise BadRow(f"{column} is not a number")
    return result


def stated(layout: Layout, row: Row) -> Preference:
    """The first reply wins, with the probability and margin that the row may give."""
    given = {role: row.get(layout.fields[role]) for role in ("probability", "margin")}
    found = {role: number(value, layout.fields[role]) for role, value in given.items() if value not in (None, "")}
    if not 0 <= found.get("probability", 1) <= 1:
        raise BadRow(f"{layout.fields['probability']} is not between 0 and 1")
    return Preference(0, 1, **found)


def verdict(layout: Layout, row: Row) -> Preference:
    """Between a row's first and second reply."""
    fields = layout.fields
    if layout.voters:
        votes = [_vote(layout, voter, row[voter]) for voter in layout.voters if row.get(voter) not in (None, "")]
        if not votes:
            raise BadRow(f"it has no {layout.voters[0]}")
        # Where most voters call it a tie, it is one. Otherwise a tie is half a vote for each side.
        share = TIE if 2 * votes.count(TIE) > len(votes) else sum(votes) / len(votes)
        margin = stated(layout, row).margin if share != TIE else 0.0
        return Preference(0, 1, share, margin) if share >= TIE else Preference(1, 0, 1 - share, margin)
    if "strength" in fields:  # HelpSteer: positive means that the second reply wins
        strength = number(row.get(fields["strength"]), fields["strength"])
        return by_score([0.0, strength])[0]._replace(margin=abs(strength))
    return by_score([number(row.get(fields[role]), fields[role]) for role in ("first_score", "second_score")])[0]


def by_score(scores: list[float]) -> tuple[Preference, ...]:
    """Every pair of replies. Scores come on any scale, so only their order counts."""
    return tuple(
        Preference(i, j, TIE)
        if scores[i] == scores[j]
        else Preference(i, j)
        if scores[i] > scores[j]
        else Preference(j, i)
        for i, j in combinations(range(len(scores)), 2)
    )


def _label(value: Any) -> str:
    """1, 1.0 and " 1" are one label, and so are (A) and a."""
    try:
        return f"{float(str(value)):g}"
    except ValueError:
        return column_name(str(value).strip())


def _vote(layout: Layout, voter: str, value: Any) -> float:
    label, first, second = _label(value), layout.fields["first"], layout.fields["second"]
    if layout.winner_values:
        one, two, *ties = map(_label, layout.winner_values)
        meanings = (
            {word: TIE for word, vote in _WORDS.items() if vote == TIE}
            | dict.fromkeys(ties, TIE)
            | {one: FIRST, two: SECOND}
        )
    elif first == "human_ref_a" and voter == "labels":  # SHP
        meanings = {"1": FIRST, "0": SECOND}
    elif voter.startswith("annotator") and (first[-1], second[-1]) == ("1", "2"):  # PandaLM
        meanings = {"1": FIRST, "2": SECOND, "0": TIE}
    else:
        meanings = _WORDS | {"a": FIRST, "b": SECOND}
        if (first[-1], second[-1]) == ("b", "a"):  # --columns put them the other way round
            meanings |= {"a": SECOND, "model_a": SECOND, "b": FIRST, "model_b": FIRST}
        if (first[-1], second[-1]) == ("1", "2") and not first.startswith("column_"):
            meanings |= {"1": FIRST, "2": SECOND}
        meanings |= {first: FIRST, second: SECOND}
        if label not in meanings and (label in ("true", "false") or label.lstrip("-").replace(".", "").isdecimal()):
            raise AmbiguousWinner(
                f"{voter} is {value}, which could mean either reply. Say which is which, as --winner-values 0,1 "
                f"if 0 means that {first} wins and 1 that {second} does. A third value is a tie."
            )
    if label not in meanings:
        raise BadRow(f"{voter} is {str(value)!r:.40}, which names neither reply (see --winner-values)")
    return meanings[label]
