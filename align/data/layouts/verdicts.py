"""From what a row says about its replies to preferences between them. Which side won is never guessed."""

import math
import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from align.data.layouts.columns import column_name
from align.data.layouts.layout import Layout, Row
from align.data.skipped import BadRow
from align.records import Preference

FIRST, SECOND, TIE = 1.0, 0.0, 0.5  # the probability that the first reply is better

_WORDS = {
    **dict.fromkeys(("first", "left"), FIRST),
    **dict.fromkeys(("second", "right"), SECOND),
    **dict.fromkeys(("tie", "tied", "tie_bothbad", "both_bad", "both", "neither", "equal", "draw", "same"), TIE),
}


class AmbiguousWinner(Exception):
    """A number in a winner column that could mean either side. Skipping its row would misread the others."""


def as_number(value: Any, column: str) -> float:
    if value is None or value == "":
        raise BadRow(f"it has no {column}")
    if isinstance(value, str) and re.search(r"[1-9]\d*,\d{3}$", value.strip()):
        raise BadRow(f"{column} has a comma that may mark thousands or decimals")
    try:
        result = float(value.replace(",", ".").replace("−", "-") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise BadRow(f"{column} is not a number")
    return result


def stated_preference(layout: Layout, row: Row) -> Preference:
    """Return a win for the first reply, with the probability and margin that the row may give."""
    given = {role: row.get(layout.fields[role]) for role in ("probability", "margin")}
    found = {role: as_number(value, layout.fields[role]) for role, value in given.items() if value not in (None, "")}
    if not 0 <= found.get("probability", 1) <= 1:
        raise BadRow(f"{layout.fields['probability']} is not between 0 and 1")
    return Preference(0, 1, **found)


def verdict(layout: Layout, row: Row) -> Preference:
    """Return the preference between a row's first and second reply: by votes, by a strength or by two scores."""
    fields = layout.fields
    if layout.voters:
        votes = [_vote(layout, voter, row[voter]) for voter in layout.voters if row.get(voter) not in (None, "")]
        if not votes:
            raise BadRow(f"it has no {layout.voters[0]}")
        # Where most voters call it a tie, it is one. Otherwise a tie is half a vote for each side.
        share = TIE if 2 * votes.count(TIE) > len(votes) else sum(votes) / len(votes)
        margin = stated_preference(layout, row).margin if share != TIE else 0.0
        return Preference(0, 1, share, margin) if share >= TIE else Preference(1, 0, 1 - share, margin)
    if "strength" in fields:  # HelpSteer: positive means that the second reply wins
        strength = as_number(row.get(fields["strength"]), fields["strength"])
        swapped = _suffixes([fields["first"], fields["second"]]) == ["2", "1"]
        (preference,) = pairs_by_score([strength, 0.0] if swapped else [0.0, strength])
        return preference._replace(margin=abs(strength))
    scores = [as_number(row.get(fields[role]), fields[role]) for role in ("first_score", "second_score")]
    (preference,) = pairs_by_score(scores)
    return preference


def pairs_by_score(scores: Sequence[float]) -> tuple[Preference, ...]:
    """Return a preference for every pair of replies. Scores come on any scale, so only their order counts."""
    preferences = []
    for first, second in combinations(range(len(scores)), 2):
        if scores[first] == scores[second]:
            preferences.append(Preference(first, second, TIE))
        elif scores[first] > scores[second]:
            preferences.append(Preference(first, second))
        else:
            preferences.append(Preference(second, first))
    return tuple(preferences)


def _label(value: Any) -> str:
    """Return a verdict in plain form, in which 1, 1.0 and " 1" are one label, and so are (A) and a."""
    try:
        return f"{float(str(value)):g}"
    except ValueError:
        return column_name(str(value).strip())


def names_a_side(value: Any) -> bool:
    """Return whether a value is a verdict whatever the replies' columns are called."""
    return isinstance(value, str) and _label(value) in (*_WORDS, "a", "b", "model_a", "model_b")


def _suffixes(sides: Sequence[str]) -> list[str]:
    """Return what tells the two replies' columns apart: a and b, or 1 and 2, in either order, or else nothing."""
    if any(side.startswith("column_") or re.search(r"\.-?\d+(\.|$)", side) for side in sides):
        return []  # these numbers are only positions
    first, second = (set(re.findall(r"[a-z]+|\d+", side)) for side in sides)
    suffixes = ["".join(first - second), "".join(second - first)]
    return suffixes if sorted(suffixes) in (["a", "b"], ["1", "2"]) else []


def winner_labels(
    sides: Sequence[str], voters: Sequence[str], votes: Sequence[Any], given: Sequence[str] | None
) -> dict[str, float]:
    """Return each winner label's probability that the first reply won. `votes` are the column's first values."""
    ties = {word: TIE for word, vote in _WORDS.items() if vote == TIE}
    if given:
        one, two, *more = map(_label, given)
        return ties | dict.fromkeys(more, TIE) | {one: FIRST, two: SECOND}
    suffixes = _suffixes(sides)
    letters = ["b", "a"] if suffixes in (["b", "a"], ["2", "1"]) else ["a", "b"]
    labels = dict(_WORDS)
    own_names = [side.rpartition(".")[2] for side in sides]
    columns = own_names if len(set(own_names)) == len(sides) and not own_names[0].isdecimal() else []
    for names in (letters, [f"model_{letter}" for letter in letters], suffixes, columns):
        labels |= dict(zip(names, (FIRST, SECOND), strict=False))
    if sides[0].startswith("human_ref_") and list(voters) == ["labels"]:  # SHP
        labels |= {"1": labels["a"], "0": labels["b"]}
    has_annotators = bool(voters) and voters[0].startswith("annotator")
    is_pandalm = "1" in suffixes and has_annotators and (len(voters) == 3 or "2" in map(_label, votes))
    if is_pandalm:
        labels["0"] = TIE
    return labels


def _vote(layout: Layout, voter: str, value: Any) -> float:
    if (label := _label(value)) in layout.labels:
        return layout.labels[label]
    if "0" not in layout.labels and re.fullmatch(r"true|false|-?[\d.]+", label):
        raise AmbiguousWinner(
            f"{voter} is {value}, which could mean either reply. Say which is which, as --winner-values 0,1 "
            f"if 0 means that {layout.fields['first']} wins and 1 that {layout.fields['second']} does. "
            "A third value is a tie."
        )
    raise BadRow(f"{voter} is {str(value)!r:.40}, which names neither reply (see --winner-values)")
