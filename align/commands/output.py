"""The files that commands write on request."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from align.errors import UserError
from align.options.shared import OutputOptions
from align.system import processes
from align.system.files import replacing, to_json


def check_output(options: OutputOptions) -> None:
    """Refuse a --to that cannot be written, before any long work."""
    path = options.to
    if path is None:
        return
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz"):
        raise UserError(f"--to {path}: the rows are written as JSON Lines, so name it {path.stem}.jsonl.")
    check_file("--to", path, options.overwrite)


@processes.on_main
def check_file(flag: str, path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise UserError(f"{flag} {path} is a folder. Name a file.")
    if path.exists() and not overwrite:
        raise UserError(f"{flag} {path} exists. Choose another name, or add --overwrite.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"{flag} {path} cannot be written: {error.strerror}.") from error


@processes.on_main
def write_rows(options: OutputOptions, rows: Iterable[Mapping[str, Any]]) -> None:
    if options.to is not None:
        with replacing(options.to) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(map(to_json, rows))


@processes.on_main
def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(to_json(value, indent=2), encoding="utf-8")
