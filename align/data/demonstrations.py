"""Examples to imitate: demonstrations, and the winners of preferences."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from align.data.imitation import DemonstrationRenderer
from align.data.ledger import Ledger, Unusable
from align.data.prepare import Comparison, usable
from align.data.verdicts import TIE
from align.records import Example


def demonstrations(
    examples: Sequence[Example], renderer: DemonstrationRenderer, max_length: int | None, ledger: Ledger
) -> list[Comparison]:
    """Each has one reply, and no preferences."""
    winners = []
    for example in examples:
        wins = Counter(
            p.chosen if p.probability > TIE else p.rejected for p in example.preferences if p.probability != TIE
        )
        if wins or len(example.replies) == 1:
            best = wins.most_common(1)[0][0] if wins else 0
            winners.append(replace(example, replies=(example.replies[best],), preferences=()))
        else:
            reason = "none of its replies wins" if example.replies else "it has no reply to imitate"
            ledger.add(Unusable(reason), example.file, example.row)
    kept = []
    for each in usable(winners, renderer, max_length, ledger):
        if each.group.replies[0].trained_tokens:
            kept.append(each)
        else:
            ledger.add(Unusable("none of the assistant's tokens fits"), each.example.file, each.example.row)
    return kept
