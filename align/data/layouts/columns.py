"""The column names that we know, by the part that each plays."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

# For each role, the names that can play it, the likeliest first.
ROLES = {
    "prompt": ("prompt", "question", "instruction", "query", "problem", "prompts", "conversations", "messages",
               "conversation", "context", "input", "history", "text"),
    "input": ("input",),
    "history": ("history",),
    "system": ("system", "system_prompt", "system_message"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_reply", "preferred_output", "preferred"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "rejected_reply", "non_preferred_output",
                 "dispreferred", "rejected_messages"),
    "probability": ("probability",),
    "margin": ("margin",),
    "first": (),
    "second": (),
    "winner": ("winner", "verdict", "preference", "choice", "label", "labels"),
    "strength": ("preference_strength", "overall_preference"),
    "ranked": ("ranked", "ranked_responses", "ranked_replies", "ranked_completions"),
    "replies": ("responses", "replies", "completions", "answers", "outputs"),
    "scores": ("scores", "ratings", "rewards"),
    "ranks": ("ranks", "rank"),
    "response": ("response", "completion", "output", "answer", "reply"),
    "score": ("score", "rating", "reward", "overall_score", "helpfulness"),
    "label": ("kto_tag", "thumbs", "thumb"),
}  # fmt: skip

# Beside a single reply these mark it as good or bad, but only if their values say so.
MAYBE_LABELS = (*ROLES["winner"], "thumbs_up", "feedback", "vote", "liked", "good", "is_good", "desirable")
CONVERSATIONS = ("messages", "conversations", "conversation", "context")  # prompt columns that may hold turns
NO_COLUMN = "none"  # in --columns, for a role that no column plays

# Two replies side by side are a stem with a pair of endings, such as response_a and response_b.
STEMS = ("response", "reply", "answer", "output", "completion", "conversation", "human_ref", "result", "prediction")
ENDINGS = [(gap + first, gap + second) for first, second in ("01", "ab", "12", "xy") for gap in ("_", "")]
SIDES = [(stem + first, stem + second) for stem in STEMS for first, second in ENDINGS] + [("first", "second")]

KNOWN = frozenset(name for names in [*ROLES.values(), *SIDES] for name in names)


@lru_cache(maxsize=4096)
def column_name(name: Any) -> str:
    """Return a name in plain form, in which letter case, spaces, hyphens and punctuation make no difference."""
    return re.sub(r"\W+", "_", str(name).lower()).strip("_") or str(name)


def column_names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def split_path(path: str) -> list[str]:
    """Return the steps of a.0.b, which may also be written a[0].b."""
    return [step.strip() for step in re.sub(r"\[(-?\d+)\]", r".\1", path).split(".")]


def position(name: Any) -> int | None:
    """Return the column number that a name in --columns spells, or None if it is not a number."""
    return int(name) if str(name).strip().isdecimal() else None
