"""Counting a dataset's prompts, pairs, repeats and lengths into its report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from align.data.layouts.gathering import digest
from align.data.layouts.verdicts import TIE
from align.data.survey.report import PERCENTILES, DataReport
from align.records import Example, Preference, Text, as_messages


class Measured(NamedTuple):
    """An example with the lengths of its texts, in characters or tokens."""

    example: Example
    prompt_length: int
    reply_lengths: list[int]


def count_examples(report: DataReport, examples: Sequence[Example]) -> None:
    """Fill in the counts of prompts and pairs, and the rows that repeat or contradict others or have empty replies."""
    prompts: set[bytes] = set()
    seen_rows: set[int] = set()
    seen_wins: set[int] = set()
    for example in examples:
        place = (example.file, example.row)
        prompt = digest(example.prompt, "user")
        replies = [digest(reply, "assistant") for reply in example.replies]
        prompts.add(prompt)
        row = hash((prompt, *replies))
        if row in seen_rows:
            report.duplicates.append(place)
        seen_rows.add(row)
        if any(map(_is_empty, example.replies)):
            report.empty_replies.append(place)
        wins = []
        for preference in example.preferences:
            winner, loser = _count_pair(report, preference)
            if preference.probability != TIE and replies[winner] != replies[loser]:
                wins.append((replies[winner], replies[loser]))
        if any(hash((prompt, worse, better)) in seen_wins for better, worse in wins):
            report.contradictions.append(place)
        seen_wins.update(hash((prompt, better, worse)) for better, worse in wins)
    report.prompts = len(prompts)


def _count_pair(report: DataReport, preference: Preference) -> tuple[int, int]:
    """Add a pair to the counts, and return the indices of its likelier winner and of the other reply."""
    winner, loser, probability, margin = preference
    if probability < TIE:
        winner, loser = loser, winner
    report.pairs += 1
    if probability == TIE:
        report.ties += 1
    elif winner < loser:
        report.first_wins += 1
    else:
        report.second_wins += 1
    if probability not in (0, TIE, 1):
        report.soft_labels += 1
    if margin != 0:
        report.margins += 1
    return winner, loser


def _is_empty(reply: Text) -> bool:
    return not any(turn["content"].strip() or turn.get("tool_calls") for turn in as_messages(reply, "assistant"))


def count_lengths(report: DataReport, measured: Sequence[Measured]) -> None:
    """Fill in the percentiles of length, and how often the longer reply wins."""
    columns = {
        "prompts": [each.prompt_length for each in measured],
        "replies": [length for each in measured for length in each.reply_lengths],
    }
    for name, lengths in columns.items():
        if lengths:
            report.lengths[name] = np.percentile(lengths, list(PERCENTILES.values()), method="nearest").tolist()
    longer_won = []
    for each in measured:
        for preference in each.example.preferences:
            lead = each.reply_lengths[preference.chosen] - each.reply_lengths[preference.rejected]
            if lead != 0 and preference.probability != TIE:
                longer_won.append((lead > 0) == (preference.probability > TIE))
    if longer_won:
        report.longer_wins = sum(longer_won) / len(longer_won)
