"""Saying what a table lacks, when its layout is not sure."""

from typing import cast

from align.data.layouts.columns import ROLES
from align.data.layouts.conversations import is_conversation, shared_prompt
from align.data.layouts.layout import Row
from align.errors import UserError
from align.records import Text


def what_is_missing(fields: dict[str, str], voters: list[str], rows: list[Row], columns: list[str]) -> str:
    """Return a message that says why no layout fits, and what to do about it."""
    listed = f"Its columns are {', '.join(name[:30] for name in columns[:30])}."
    for one, other in (("chosen", "rejected"), ("rejected", "chosen"), ("first", "second"), ("second", "first")):
        if one in fields and other not in fields:
            return f"it has {one} replies but no {other} column. {listed} Name it: --columns {other}=NAME."
    if "first" in fields:
        sides = f"{fields['first']} and {fields['second']}"
        if voters:
            count = str(rows[0].get(voters[0])).count(",") + 1
            return (
                f"{voters[0]} holds {count} verdicts a row, and nothing says which two replies each compares. "
                "Write a row for each comparison, with two replies and one winner."
            )
        return (
            f"it has two replies, {sides}, but no winner column. {listed} Name it with --columns winner=NAME, "
            "or if the verdicts are in another file, join the two first."
        )
    if "replies" in fields:
        name = fields["replies"]
        return (
            f"{name} lists replies, but no scores or ranks order them. If the best is first: --columns ranked={name}."
        )
    if voters and "response" not in fields:
        return (
            f"it has a winner column, {voters[0]}, but not the two replies. {listed} Name them with "
            "--columns first=NAME,second=NAME, or if their text is in another file, join the two first."
        )
    return (
        f"no layout fits. {listed} Name its fields, as --columns prompt=NAME,chosen=NAME,rejected=NAME. "
        f"Where there is no header, give positions from 1. The fields are {', '.join(ROLES)}."
    )


def check_no_prompt_is_missed(file: str, rows: list[Row], sides: list[str], free: list[str], role: str) -> None:
    """Stop if bare replies stand beside an unknown column of sentences, which may be their prompt.

    Nothing else would show it, because training without the prompts would look just as healthy.
    """
    pairs = [[row.get(side) for side in sides] for row in rows]
    bare = [pair for pair in pairs if all(isinstance(text, str) and not is_conversation(text) for text in pair)]
    unrelated = [pair for pair in bare if not shared_prompt(cast(list[Text], pair))[0]]
    worded = [name for name in free if any(isinstance(row.get(name), str) and " " in row[name].strip() for row in rows)]
    if worded and 2 * len(unrelated) > len(rows):
        raise UserError(
            f"{file}: no column is named as a prompt. If {worded[0]} is one, add --columns prompt={worded[0]}. "
            f"If the replies stand alone, name only them: --columns {role}={sides[0]}."
        )
