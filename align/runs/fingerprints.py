"""Digests of a run's inputs, so that a run is never resumed, or taken as finished, on inputs that have changed."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from align.options.recipes import flag
from align.options.shared import Options
from align.options.stored import INPUTS, product_folder
from align.stored.manifest import CARD, listed_files
from align.system import processes
from align.system.files import file_digest
from align.system.functions import function_file


@processes.on_main
def fingerprints(options: Options, out: Path) -> dict[str, str]:
    given = {name: value for name in INPUTS if (value := getattr(options, name, None)) is not None}
    return {f"the content of {flag(name)}": content_digest(value, out.resolve()) for name, value in given.items()}


def content_digest(value: Any, out: Path | None = None) -> str:
    """A digest of an input's files, rows or code. The run folder `out` is left out of any folder that holds it."""
    digest = hashlib.sha256()
    for part in _parts(value, out):
        digest.update(part)
    return digest.hexdigest()


def local_path(name: str) -> Path | None:
    """What a model's, function's or dataset's name points to on this machine, if anything."""
    if file := function_file(name):
        candidates = [file]
    else:
        candidates = [product_folder(Path(name)), Path(name)]
        before_selector = name.rpartition(":")[0]
        if len(before_selector) > 1:  # one letter is a Windows drive
            candidates.append(Path(before_selector))
    return next((path for path in candidates if path.exists()), None)


def _files(path: Path | None, out: Path | None) -> list[Path]:
    """The files that make an input what it is. A model's card and the notes that a user keeps beside it do not."""
    if path is None:
        return []
    if not path.is_dir():
        return [path] if path.is_file() else []
    written = listed_files(path)
    files = [path / name for name in written] if written else list(path.rglob("*"))
    visible = [file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    outside_the_run = [file for file in visible if out not in file.resolve().parents]
    return sorted(file for file in outside_the_run if file.is_file() and file.name != CARD)


def _parts(value: Any, out: Path | None) -> Iterator[bytes]:
    if isinstance(value, str):
        yield from map(file_digest, _files(local_path(value), out))
    elif callable(value):
        yield _behaviour(value).encode(errors="replace")
    elif isinstance(value, Iterable) and not isinstance(value, Iterator):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            if isinstance(item, dict):
                yield repr(item).encode(errors="replace")
            else:
                yield from _parts(item, out)


def _behaviour(value: Any, depth: int = 6) -> str:
    """Describe a function by its code, and by the plain values that it holds or reads, down to this depth."""
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    held: list[Any] = []
    if isinstance(value, tuple | list | dict):
        held = list(chain(*value.items()) if isinstance(value, dict) else value)
    elif isinstance(value, set | frozenset):
        held = sorted(_behaviour(each, depth) for each in value)
    elif isinstance(value, partial):
        held = [value.func, value.args, *value.keywords.items()]
    elif inspect.ismethod(value):
        held = [value.__func__, value.__self__]
    elif inspect.iscode(value):
        held = [value.co_code, value.co_consts, value.co_names]
    elif inspect.isfunction(value):
        reads = inspect.getclosurevars(value)
        held = [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        held += [*reads.nonlocals.items(), *sorted(reads.globals.items())]
    elif not isinstance(value, type | ModuleType):
        held = [inspect.getattr_static(value, "__call__", None), *getattr(value, "__dict__", {}).items()]
    inside = [_behaviour(each, depth - 1) for each in held] if depth else ""
    return f"{type(value).__name__}({inside})"
