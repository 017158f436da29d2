"""A run folder: which run it holds, its logs, its checkpoint and its results."""

import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import torch
import yaml

from align.errors import UserError, first_line
from align.files import remove, replacing, to_json
from align.options import as_recipe
from align.options.recipes import flag
from align.options.shared import Training
from align.records import Metrics
from align.runs.fingerprints import INPUTS, fingerprints, local_path
from align.terminal import say

FORMAT = 1
LOGS = ("metrics.jsonl", "samples.jsonl")
CONTENTS = ("checkpoints", "model", *LOGS, "recipe.yaml")  # and summary.json, which says whose folder it is
LOCK = ".lock"
MAY_CHANGE = ("out", "device", "micro_tokens", "checkpoint_minutes")  # these do not bear on the result


class RunFolder:
    """Making one changes nothing on disk. It raises if --out holds anything but this very run."""

    def __init__(self, options: Training) -> None:
        self.path, self.restart, self.recipe = options.out, options.restart, as_recipe(options)
        for name in INPUTS:
            given = self.recipe.get(name)
            for source in given if isinstance(given, list) else [given]:
                path = local_path(source) if isinstance(source, str) else None
                if path and any(path.resolve().is_relative_to((self.path / ours).resolve()) for ours in CONTENTS):
                    raise UserError(f"{flag(name)} {source} is part of --out {self.path}. Choose another --out.")
        self.inputs = fingerprints(options, self.path)
        self.summary = self._own_summary()
        self.finished = self.summary.get("status") == "finished"
        if self.finished:
            say(f"{self.path} holds this run, finished. --restart runs it again.")

    def _own_summary(self) -> Metrics:
        """The summary so far, or nothing if the run is to begin afresh."""
        if not self.path.exists():
            return {}
        if not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file, not a folder.")
        try:
            summary = json.loads((self.path / "summary.json").read_bytes())
            stored, later = summary["options"], summary["format"] > FORMAT
        except (OSError, ValueError, KeyError, TypeError):
            if all(entry.name.startswith(".") for entry in self.path.iterdir()):
                return {}
            raise UserError(f"--out {self.path} holds files that are not an align run. Choose another --out.") from None
        if self.restart:
            return {}
        if later:
            raise UserError(f"{self.path} was written by a later align. Upgrade to resume it.")
        if changes := self._changes(stored, summary["inputs"]):
            raise UserError(
                f"--out {self.path} holds another run ({'; '.join(changes)}). "
                "Choose another --out, or add --restart to discard it."
            )
        return summary

    def _changes(self, stored: Mapping[str, Any], inputs: Mapping[str, str]) -> list[str]:
        if stored["command"] != self.recipe["command"]:
            return [f"it is one of align {stored['command']}"]
        now = json.loads(to_json(self.recipe))
        changes = [
            f"{flag(n)} was {stored[n]}, and is now {now[n]}"
            for n in now
            if n not in MAY_CHANGE and stored.get(n, now[n]) != now[n]
        ]
        return changes or [
            f"the content of {flag(name)} has changed" for name in inputs if inputs[name] != self.inputs.get(name)
        ]

    @contextmanager
    def claimed(self, facts: Metrics, also: Sequence[Path] = ()) -> Iterator[None]:
        """Hold the folder against other runs, and mark it as this run's.

        A fresh start clears what a run writes, `also` included. The user's own files stay.
        """
        lock = filelock.FileLock(self.path / LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is writing to {self.path}.") from None
        except OSError as error:
            raise UserError(f"--out {self.path} cannot be written: {error.strerror}.") from error
        try:
            self.summary = self._own_summary()  # another run may have come and gone while ours was loading
            if not self.summary:
                for path in [*(self.path / name for name in CONTENTS), *also]:
                    remove(path)
            versions = {name: version(name) for name in ("align-rlhf", "torch", "transformers")}
            self.summary = {"format": FORMAT, "status": "running", "train_seconds": 0.0, "eval": {}, "data": facts}
            self.report(
                versions=versions | {"python": platform.python_version()}, options=self.recipe, inputs=self.inputs
            )
            with replacing(self.path / "recipe.yaml") as draft:
                draft.write_text(yaml.safe_dump(self.recipe, sort_keys=False, allow_unicode=True), encoding="utf-8")
            yield
        except BaseException as error:
            if self.summary.get("status") == "running":
                self.report(status="failed" if isinstance(error, Exception) else "interrupted")
            raise
        finally:
            lock.release()

    def report(self, **fields: Any) -> None:
        self.summary |= fields
        with replacing(self.path / "summary.json") as draft:
            draft.write_text(to_json(self.summary, indent=2), encoding="utf-8")

    def log(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            with (self.path / name).open("ab") as file:
                file.write("".join(map(to_json, rows)).encode())

    def save_checkpoint(self, state: dict[str, Any], seconds: float) -> None:
        """The last one stays whole until this one is."""
        sizes = {name: (self.path / name).stat().st_size for name in LOGS if (self.path / name).exists()}
        (self.path / "checkpoints").mkdir(exist_ok=True)
        with replacing(self._checkpoint) as draft:
            try:
                torch.save({"format": FORMAT, "learner": state, "seconds": seconds, "logs": sizes}, draft)
            except RuntimeError as error:  # torch's word for a failed write
                raise UserError(f"{self._checkpoint} cannot be written. Is the disk full?") from error

    def load_checkpoint(self) -> tuple[dict[str, Any] | None, float]:
        """The learner's state and the seconds spent on it. The logs go back to that moment."""
        saved: dict[str, Any] = {"learner": None, "seconds": 0.0, "logs": {}}
        if self._checkpoint.exists():
            try:
                saved = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
            except Exception as error:
                raise UserError(
                    f"{self._checkpoint} is damaged ({first_line(error)}). --restart begins afresh."
                ) from error
        for name in LOGS:
            if (self.path / name).exists():
                with (self.path / name).open("rb+") as file:
                    file.truncate(min(saved["logs"].get(name, 0), file.seek(0, 2)))
        return saved["learner"], saved["seconds"]

    @property
    def _checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.pt"
