"""Discarding what a run wrote in its folder, and nothing else."""

import re
from pathlib import Path

from align.options.chains import OUTPUT_SUFFIXES
from align.options.stored import find_summary
from align.records import LOGS, Metrics
from align.runs.checkpoints import checkpoint_files
from align.stored import manifest
from align.system.files import remove, remove_empty_folders, replacing, to_json

# The lines of a format 1 card, apart from its verdict.
_CARD_LINE = re.compile(
    r"|---|tags:|- \w+|(library_name|pipeline_tag|base_model): \S+"
    r"|A language model, (fine-tuned on demonstrations|aligned by [A-Z]+)\."
    r"|A Bradley-Terry reward model, with one output: the higher, the more preferred\."
    r"|An agent, which `align\.agents\.load_agent` loads\."
    r"|align \S+ trained it for [\d,]+ steps\.|These are the weights of step [\d,]+\."
    r"|\| Option \| Value \||\| Held out \| Value \| Note \||(\| --- )+\|"
    r"|\| \w+ \| `[^|]*` \||\| `[^|]*` \|[^|]*\|[^|]*\|"
    r"|It has had no test for safety\. The terms of its starting model and of its data apply to it\."
)
_MTIME_TOLERANCE = 2  # seconds between the times of two files that were written together


def clear(run: Path) -> None:
    """Delete the files of the run in this folder, and those of its stages. Its summary stays, marked as discarded."""
    if (summary := find_summary(run)) is None:
        return
    adopt_old_card(run, summary)
    with replacing(run / "summary.json") as draft:  # first, so that a kill leaves nothing that looks like a run
        draft.write_text(to_json(summary | {"status": "discarded"}, indent=2), encoding="utf-8")
    for name, stage in summary.get("stages", {}).items():
        if name.isidentifier() and stage["command"] in OUTPUT_SUFFIXES:
            remove(run / (name + OUTPUT_SUFFIXES[stage["command"]]))
    for name in ("model", "adapter"):
        manifest.remove_own_files(run / name)
    events = [file for name in ("events.out.tfevents.*", "hparams.yml") for file in run.glob(f"tensorboard/**/{name}")]
    for file in [*checkpoint_files(run / "checkpoints"), *events]:
        remove(file)
    for name in (*LOGS, "recipe.yaml", "report.html", ".model.partial"):
        remove(run / name)
    for name in ("checkpoints", "tensorboard"):
        remove_empty_folders(run / name)


def adopt_old_card(run: Path, summary: Metrics) -> None:
    """Add the card of a format 1 run, which kept no manifest, to align's own files, unless the user has edited it.

    It counts as unedited if it is no newer than the summary, and has only the lines that align wrote.
    """
    card = run / "model" / manifest.CARD
    if "migrated_from" not in summary or not card.is_file() or manifest.listed_files(card.parent) is not None:
        return
    verdict = {finding["text"] for finding in summary.get("verdict", ())}
    lines = card.read_text(encoding="utf-8", errors="replace").splitlines()
    untouched = card.stat().st_mtime <= (run / "summary.json").stat().st_mtime + _MTIME_TOLERANCE
    if untouched and all(line in verdict or _CARD_LINE.fullmatch(line) for line in lines):
        manifest.add_to_manifest(card)
