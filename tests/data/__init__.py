from pathlib import Path

from align import data
from align.options.shared import DatasetOptions

INPUTS = Path(__file__).parent / "inputs"


def read(source, need="anything", **given):
    options = DatasetOptions(data=source, **given)
    skipped = data.SkippedRows(options.skip_bad_rows)
    found = data.read(options.data, options, need, skipped)
    skipped.check()
    return found.examples


def plain(text, role):
    """A lone turn is the same as its text."""
    return text[0]["content"] if not isinstance(text, str) and [turn["role"] for turn in text] == [role] else text


def triples(source, **given):
    """Each preference as its prompt, its winner and its loser."""
    return [
        (plain(e.prompt, "user"), plain(e.replies[p.chosen], "assistant"), plain(e.replies[p.rejected], "assistant"))
        for e in read(source, **given)
        for p in e.preferences
    ]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}
