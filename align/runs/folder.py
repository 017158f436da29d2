"""A run folder: claiming it, its summary and its logs."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import filelock
import yaml

from align.errors import UserError, first_line, refuse_newer_format
from align.options import as_recipe
from align.options.migration import RUN_FORMAT, model_dependent_options
from align.options.recipes import flag, without_secrets
from align.options.resuming import RESOLVED
from align.options.shared import Resumable, listed
from align.options.stored import INPUTS, find_summary, places, product_folder
from align.records import CONTENTS, LOGS, Metrics
from align.runs.checkpoints import has_checkpoint
from align.runs.clearing import adopt_old_files, clear
from align.runs.fingerprints import fingerprints, local_path
from align.runs.identity import differences, extends, is_lifted
from align.stored import manifest
from align.system import processes
from align.system.files import replacing, to_json

LOCK_FILE = ".lock"
MICRO_TOKENS_FILE = ".micro-tokens"
MOST_ERROR_CHARACTERS = 500

_claimed: set[Path] = set()  # the folders that this process is writing


def is_abandoned(run: Path) -> bool:
    """Return whether a run has left its lock file, and no process holds that lock."""
    if run.resolve() in _claimed or not (run / LOCK_FILE).is_file():  # on NFS, trying our own lock would release it
        return False
    try:
        with filelock.FileLock(run / LOCK_FILE, timeout=0):
            pass
        (run / LOCK_FILE).touch()  # some versions of filelock delete it, and the answer must be the same next time
    except OSError:  # it is held, or we may not write here
        return False
    return True


class RunFolder:
    """The folder that --out names. Only the main process reads and writes it.

    Making this object changes nothing on disk. It raises if the folder holds anything but this very run.
    """

    def __init__(self, options: Resumable, also: Sequence[Path] = ()) -> None:
        """`also` holds the paths that a chain's stages write."""
        self.path = options.out
        self.restart = options.restart
        self.recipe = as_recipe(options)
        self._stages = also
        self._settings = getattr(options, "settings", {})
        self._refuse_inputs_that_would_be_overwritten()
        self.inputs = fingerprints(options, self.path)
        self.summary = self._own_summary()

    def _refuse_inputs_that_would_be_overwritten(self) -> None:
        written = [*(self.path / name for name in CONTENTS), *self._stages]
        recipes = [self.recipe, *self.recipe.get("stages", {}).values()]
        for recipe, name in product(recipes, INPUTS):
            for source in listed(recipe.get(name)):
                path = local_path(source) or Path(source)
                if any(path.resolve().is_relative_to(ours.resolve()) for ours in written):
                    raise UserError(f"{flag(name)} {source} is part of --out {self.path}. Choose another --out.")

    @processes.on_main
    def is_finished(self) -> bool:
        """Whether there is nothing left to do. A run whose model is gone has yet to be exported again."""
        if self.summary.get("status") != "finished" or not manifest.is_complete(product_folder(self.path)):
            return False
        return not (self._has_more_to_do(self.summary) and has_checkpoint(self.path))

    def _has_more_to_do(self, summary: Metrics) -> bool:
        return extends(summary, self.recipe) or is_lifted(summary.get("stopped"), self.recipe)

    def resolved(self) -> Metrics:
        """The values that the run worked out as it began, for the options that still ask for a default."""
        stored = self.summary.get("options", {})
        return {name: stored[name] for name in RESOLVED if name in stored and self.recipe[name] is None}

    @processes.on_main
    def _own_summary(self) -> Metrics:
        """The summary so far, or nothing if the run is to begin afresh."""
        if not self.path.exists():
            return {}
        if not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file, not a folder.")
        if (summary := find_summary(self.path)) is None:
            if all(entry.name.startswith(".") for entry in self.path.iterdir()):
                return {}
            raise UserError(f"--out {self.path} holds files that are not an align run. Choose another --out.")
        if self.restart or summary["status"] == "discarded":
            return {}
        refuse_newer_format(self.path, summary["format"], RUN_FORMAT)
        if "migrated_from" in summary and "model" in summary["options"] and "model" in self.recipe:
            summary["options"] |= self._options_that_depend_on_the_model(summary["options"])
        if changes := differences(summary, self.recipe, self.inputs):
            raise UserError(
                f"--out {self.path} holds another run ({'; '.join(changes)}). "
                "Choose another --out, or add --restart to discard it."
            )
        if summary["status"] == "finished" and extends(summary, self.recipe):
            if summary["stopped"] and not is_lifted(summary["stopped"], self.recipe):
                raise UserError(
                    f"{self.path} cannot be extended: it stopped because {summary['stopped']}. "
                    "Raise that limit too, or set it to none."
                )
            if not has_checkpoint(self.path):
                raise UserError(f"{self.path} cannot be extended, because its checkpoint is gone.")
        return summary

    def _options_that_depend_on_the_model(self, stored: Metrics) -> Metrics:
        from align.stored.pretrained import Pretrained  # agents do without Transformers

        pretrained = Pretrained.find(self.recipe["model"], self.recipe["trust_remote_code"])
        weights = pretrained.count_weights(as_scorer=stored["command"] == "reward")
        return model_dependent_options(stored, weights, pretrained.usable_context(pretrained.tokenizer()))

    @contextmanager
    def claimed(self, inputs: Mapping[str, str], resolved: Metrics, **fields: Any) -> Iterator[None]:
        """Hold the folder against other runs, and mark it as this run's with these fields of its summary.

        `resolved` holds the values that stand in for defaults. A fresh start deletes what align wrote, and no more.
        """
        lock = filelock.FileLock(self.path / LOCK_FILE, timeout=0)
        self._acquire(lock)
        claim = self.path.resolve()
        _claimed.add(claim)
        try:
            self.inputs |= inputs
            earlier = self._own_summary()  # again: another run may have come and gone while ours was loading
            self._prepare(earlier)
            self.recipe |= resolved
            versions = {name: version(name) for name in ("align-rlhf", "torch", "transformers")}
            self.summary = {"format": RUN_FORMAT, "status": "running", "train_seconds": 0.0, "eval": {}, **fields}
            self.summary |= {"versions": versions | {"python": platform.python_version()}}
            self.summary |= {"options": self.recipe, "inputs": self.inputs, "places": places(self.recipe, self.path)}
            with self._running():
                yield
        finally:
            _claimed.discard(claim)
            lock.release()

    @processes.on_main
    def _prepare(self, earlier: Metrics) -> None:
        if earlier:
            adopt_old_files(self.path, earlier)
            return
        for run in (self.path, *self._stages):
            clear(run)

    @processes.on_main
    def _acquire(self, lock: filelock.BaseFileLock) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is writing to {self.path}.") from None
        except OSError as error:
            raise UserError(f"--out {self.path} cannot be written: {error.strerror}.") from error

    @contextmanager
    def _running(self) -> Iterator[None]:
        self.report(status="running")
        try:
            self._write("recipe.yaml", yaml.safe_dump(self.recipe, sort_keys=False, allow_unicode=True))
            yield
        except BaseException as error:
            with suppress(UserError):  # the disk may be what failed
                self.report(**self.ending(error))
            raise

    def ending(self, error: BaseException) -> Metrics:
        """Return the fields of the summary that say how this error ended the run."""
        if not isinstance(error, Exception):
            return {"status": "interrupted"}
        reason = first_line(error)
        if not isinstance(error, UserError) and reason != type(error).__name__:
            reason = f"{type(error).__name__}: {reason}"
        return {"status": "failed", "error": without_secrets(reason, self._settings)[:MOST_ERROR_CHARACTERS]}

    def report(self, **fields: Any) -> None:
        """Put these fields in the summary, and write it."""
        self.summary |= fields
        self._write("summary.json", to_json(self.summary, indent=2))

    def _write(self, name: str, text: str) -> None:
        if processes.is_main():
            with replacing(self.path / name) as draft:
                draft.write_text(text, encoding="utf-8")

    def save_micro_tokens(self, tokens: int) -> None:
        """Leave a lower --micro-tokens for the run to resume with.

        Any process may write this, because the one that ran out of memory cannot tell the others.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / MICRO_TOKENS_FILE).write_text(str(tokens), encoding="utf-8")

    def forget_micro_tokens(self) -> None:
        (self.path / MICRO_TOKENS_FILE).unlink(missing_ok=True)

    def saved_micro_tokens(self) -> int | None:
        """The lowest --micro-tokens that any process has left, if one has."""
        file = self.path / MICRO_TOKENS_FILE
        own = file.read_text(encoding="utf-8") if file.is_file() else ""
        return min((int(text) for text in processes.gather(own) if text.isdecimal()), default=None)

    def log(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        try:
            if rows and processes.is_main():
                with (self.path / name).open("ab") as file:
                    file.write("".join(map(to_json, rows)).encode())
        except OSError as error:
            raise UserError(f"{self.path / name} cannot be written: {error.strerror}.") from error

    def log_sizes(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size for name in LOGS if (self.path / name).exists()}

    @processes.on_main
    def trim_logs(self, sizes: Mapping[str, int]) -> None:
        """Cut the logs back to the sizes that they had at a checkpoint."""
        for name, size in self.log_sizes().items():
            with (self.path / name).open("rb+") as file:
                file.truncate(min(sizes.get(name, 0), size))
