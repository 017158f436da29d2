"""Writing files whole or not at all, and JSON that any reader accepts."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from align.errors import UserError

LARGE = 2**26  # bytes: the digest of such a file is worth remembering


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a free path beside `path` on which to prepare it. Whatever is left there afterwards is removed."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        remove(draft)
        yield draft
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from error
    finally:
        remove(draft)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path of a draft file. It takes `path`'s place only if the block succeeds."""
    with drafting(path) as draft:
        yield draft
        flush(draft)
        draft.replace(path)


def flush(file: Path) -> None:
    with file.open("rb+") as written:
        os.fsync(written.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif path.is_symlink() or path.exists():
        path.unlink()


def remove_empty_folders(top: Path) -> None:
    """Remove each folder in `top`, and `top` itself, that holds no file."""
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def share_weights_like(ordinary: Path) -> None:
    """Give the weights beside a file its permissions. safetensors lets only the owner read them, whatever the umask."""
    for weights in ordinary.parent.glob("*.safetensors"):
        shutil.copymode(ordinary, weights)


def file_digest(file: Path) -> bytes:
    """Return the SHA-256 of a file's content. A large file is read again only once it has changed."""
    status = file.stat()
    read = _digest if status.st_size >= LARGE else _digest.__wrapped__
    return read(file.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _digest(file: Path, version: tuple[int, ...]) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def to_json(value: Any, indent: int | None = None) -> str:
    """Return the value as JSON and a line end. JSON has no NaN, so a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: finite(inner) for name, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, default=str) + "\n"
