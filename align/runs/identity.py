"""Whether the run in a folder is the one that is being asked for, and whether it has more to do."""

import json
import re
from collections.abc import Mapping
from typing import Any

from align.options.recipes import flag, keyword
from align.options.resuming import RESOLVED, counts_passes
from align.options.shared import listed
from align.options.stored import INPUTS, selector
from align.records import Metrics
from align.runs.fingerprints import local_path
from align.system.files import to_json

# These do not bear on the result.
MAY_CHANGE = (
    "out",
    "device",
    "micro_tokens",
    "checkpoint_minutes",
    "track",
    "trust_remote_code",
    "shard",
    "cuda_graphs",
    "gradient_checkpointing",
    "max_memory",
    "keep_checkpoint",
)
LIMITS = ("kl_budget", "token_kl_budget", "stop_at")  # these say only when to stop early
TOKENS = "the data as tokens"


def extends(summary: Metrics, recipe: Mapping[str, Any]) -> bool:
    """Whether the recipe gives the run a new --steps that it can go on to.

    A finished run needs more than it had. An unfinished one needs no fewer than it first had.
    """
    steps = recipe.get("steps")
    if not steps or steps == summary["options"].get("steps"):
        return False
    if summary["status"] == "finished":
        return steps > summary["planned_steps"]
    return steps >= summary["first_planned"]


def limit_passed(stopped: str) -> tuple[str, float]:
    """The option and its value, as a reason for stopping early names them."""
    found = re.search(r"(--[\w-]+) (-?[\d.]+(?:e[-+]\d+)?)", stopped)
    return (keyword(found[1]), float(found[2])) if found else ("", 0.0)


def is_lifted(stopped: str | None, recipe: Mapping[str, Any]) -> bool:
    """Whether the limit that stopped a run early is now higher, or gone."""
    name, passed = limit_passed(stopped or "")
    if name not in LIMITS:
        return False
    return recipe[name] is None or float(f"{recipe[name]:g}") > passed  # rounded, as the reason has it


def differences(summary: Metrics, recipe: Mapping[str, Any], inputs: Mapping[str, str]) -> list[str]:
    """Say in what ways the stored run is not the one asked for. The list is empty if it is the same.

    `inputs` are the digests known so far: those of hub models and datasets come only once they are loaded.
    Each stage of a chain is compared when it runs, and a reward function that stopped the run may have been mended.
    """
    stored = summary["options"]
    now = json.loads(to_json(recipe))
    if stored["command"] != now["command"]:
        return [f"it is one of align {stored['command']}"]
    free = {*MAY_CHANGE, *LIMITS, "stages", *summary.get("may_change", ())}
    free |= {name for name in RESOLVED if now.get(name) is None}
    if counts_passes(now["command"]):
        free.add("epochs")  # the steps that they make are compared
    if extends(summary, recipe):
        free |= {"steps", "eval_every"}
    fixed = [name for name in now if name in stored and name not in free]
    changed = [name for name in fixed if not same_value(name, stored[name], now[name])]
    if changed:
        return [f"{flag(name)} was {stored[name]}, and is now {now[name]}" for name in changed]
    known = {name: digest for name, digest in summary["inputs"].items() if name not in summary.get("to_mend", ())}
    if "migrated_from" in summary and _data_is_known_by_content(now):
        known.pop(TOKENS, None)  # an earlier release may have made other tokens of the same rows
    return [f"{name} has changed" for name, digest in inputs.items() if known.get(name, digest) != digest]


def same_value(option: str, stored: Any, now: Any) -> bool:
    """Whether an option is unchanged. A local input may be spelled in any way, since its digest is compared too."""
    if option not in INPUTS or len(listed(stored)) != len(listed(now)):
        return bool(stored == now)
    return all(
        before == name or (local_path(name) is not None and selector(before) == selector(name))
        for before, name in zip(listed(stored), listed(now), strict=True)
    )


def _data_is_known_by_content(recipe: Mapping[str, Any]) -> bool:
    """Whether none of the data is on the hub. A dataset there is known only by its tokens."""
    names = [*listed(recipe.get("data")), *listed(recipe.get("eval_data"))]
    return all(name.lower() in ("none", "<rows in python>") or local_path(name) for name in names)
