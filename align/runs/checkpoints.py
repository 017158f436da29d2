"""A run's checkpoints: the whole state at the last one, and the weights of the best step if that is an earlier one.

Each is a file that torch loads without running code. Sharded tensors lie in a folder beside it, which the file names.
"""

import os
import re
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from align.errors import UserError, first_line, refuse_newer_format
from align.options.shared import Resumable
from align.system import processes
from align.system.files import remove, remove_empty_folders, replacing
from align.system.shards import ShardFolder, is_sharded, whole, write_shards

FORMAT = 2
FOLDER = "checkpoints"
LAST = "last"
IN_SHARDS = "in shards"  # the key by which a file names the folder that holds a tensor

_OURS = re.compile(r"\.?(last|best-\d+)\.(pt|pt\.partial|[0-9a-f]{8}\.shards)")


@dataclass
class Progress:
    """What the loop itself must remember."""

    seconds: float = 0.0  # in steps
    overhead: float = 0.0  # seconds of saving and reporting
    best_step: int | None = None
    best_score: float = float("-inf")
    stopped: str | None = None  # why the run ended before its last step
    logs: dict[str, int] = field(default_factory=dict)  # each log's size
    unlogged: dict[str, Any] | None = None  # the last step's metrics, if its validation is yet to succeed


def has_checkpoint(run: Path) -> bool:
    """Return whether this run folder holds a state to resume from, as this process sees it."""
    return (run / FOLDER / f"{LAST}.pt").exists()


def will_resume(options: Resumable) -> bool:
    """Return whether a run with these options goes on from a checkpoint. Every process must call this."""
    return not options.restart and processes.on_main(has_checkpoint)(options.out)


def remove_checkpoints(run: Path) -> None:
    """Delete the checkpoints that align wrote in this run folder, and their folder if nothing else is in it."""
    for path in sorted(_own_files(run / FOLDER), key=lambda path: path.name != f"{LAST}.pt"):  # it names the others
        remove(path)
    remove_empty_folders(run / FOLDER)


def _own_files(folder: Path) -> dict[Path, str]:
    """Return what is align's in a folder of checkpoints, drafts included, each with the name of its checkpoint."""
    return {path: found[1] for path in folder.glob("*") if (found := _OURS.fullmatch(path.name))}


class Checkpoints:
    """Writes and reads the files in a run's `checkpoints/`.

    A file stays until its successor is complete, and the best weights stay until no checkpoint refers to them.
    """

    def __init__(self, run: Path) -> None:
        self.run = run
        self.folder = run / FOLDER
        self._saved_best: int | None = None

    def save(self, learner: dict[str, Any], progress: Progress) -> None:
        self._write(LAST, {"format": FORMAT, "learner": learner, "progress": asdict(progress)})
        self._saved_best = progress.best_step
        self._keep_best(progress.best_step)

    def load(self) -> tuple[dict[str, Any] | None, Progress]:
        if not processes.on_main(has_checkpoint)(self.run):
            return None, Progress()
        saved = self._read(LAST)
        refuse_newer_format(self.folder / f"{LAST}.pt", saved["format"], FORMAT)
        progress = Progress(**saved["progress"])
        self._saved_best = progress.best_step
        return saved["learner"], progress

    def save_best(self, weights: dict[str, torch.Tensor], step: int) -> None:
        self._keep_best(self._saved_best)  # first, to make room
        self._write(f"best-{step}", weights)

    def load_best(self, step: int) -> dict[str, Any]:
        return self._read(f"best-{step}")

    @processes.on_main
    def has_best(self, step: int) -> bool:
        return (self.folder / f"best-{step}.pt").exists()

    def forget_best(self) -> None:
        """Delete the best weights, once the run's model holds them."""
        self._keep_best(None)

    @processes.on_main
    def restore_best(self, step: int, read: Callable[[], dict[str, torch.Tensor]]) -> None:
        """Undo `forget_best`. Only the main process reads the weights."""
        self._write_file(f"best-{step}", read(), shards=None)

    @processes.on_main
    def _keep_best(self, step: int | None) -> None:
        for path, name in _own_files(self.folder).items():
            if name not in (LAST, f"best-{step}"):
                remove(path)

    def _write(self, name: str, state: Any) -> None:
        sharded: list[torch.Tensor] = []
        _mapped(state, is_sharded, sharded.append)
        shards = self._new_shared_folder(name) if sharded else None
        if shards is not None:
            keys = {tensor: str(number) for number, tensor in enumerate(sharded)}
            write_shards({key: tensor for tensor, key in keys.items()}, shards)
            state = _mapped(state, is_sharded, lambda x: {IN_SHARDS: shards.name, "key": keys[x], "shape": [*x.shape]})
        elif sharded:
            state = _mapped(state, is_sharded, whole)
        processes.on_main(self._write_file)(name, state, shards)

    def _new_shared_folder(self, name: str) -> Path | None:
        """Make a folder for shards. Returns None unless every process sees it, as those on other machines may not."""

        @processes.on_main
        def make() -> str:
            folder = self.folder / f"{name}.{secrets.token_hex(4)}.shards"
            try:
                folder.mkdir(parents=True)
            except OSError as error:
                raise UserError(f"{folder} cannot be written: {error.strerror}.") from error
            return folder.name

        shards = self.folder / make()
        return shards if all(processes.gather(shards.is_dir())) else None

    def _write_file(self, name: str, state: Any, shards: Path | None) -> None:
        file = self.folder / f"{name}.pt"
        with replacing(file) as draft:
            self.folder.mkdir(exist_ok=True)
            try:
                torch.save(state, draft)
            except RuntimeError as error:  # torch's word for a failed write
                raise UserError(f"{file} cannot be written. Is the disk full?") from error
        for path, owner in _own_files(self.folder).items():
            if owner == name and path not in (file, shards):
                remove(path)

    def _read(self, name: str) -> Any:
        """Each process maps the file if all see the same one. Otherwise the main process reads it and sends it."""
        stats = [file.stat() for file in self.folder.glob(f"{name}.pt")]
        stamps = processes.gather([(stat.st_size, stat.st_mtime_ns) for stat in stats])
        is_shared = all(stamp == stamps[0] for stamp in stamps)
        state = self._load(name) if is_shared else processes.on_main(self._load)(name)

        @cache
        def shards(folder: str) -> ShardFolder:
            if not _OURS.fullmatch(folder):
                raise UserError(f"{self.folder / name}.pt is damaged: it names {folder}. --restart begins afresh.")
            return ShardFolder(self.folder / folder)

        def is_in_shards(item: Any) -> bool:
            return isinstance(item, dict) and IN_SHARDS in item

        return _mapped(state, is_in_shards, lambda item: shards(item[IN_SHARDS]).stored(item["key"], item["shape"]))

    def _load(self, name: str) -> Any:
        """The file is mapped, so that there is no second copy of the state. Windows could then not replace it."""
        file = self.folder / f"{name}.pt"
        try:
            return torch.load(file, map_location="cpu", weights_only=True, mmap=os.name == "posix")
        except Exception as error:
            raise UserError(f"{file} is damaged ({first_line(error)}). --restart begins afresh.") from error


def _mapped(state: Any, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Return nested dictionaries with the wanted values changed."""
    if is_wanted(state):
        return change(state)
    if type(state) is dict:
        return {key: _mapped(value, is_wanted, change) for key, value in state.items()}
    return state
