"""From what the user named to the tables that it stands for: files, folders, hub datasets and Python objects."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from align.data.files.containers import SUFFIXES, read_file, suffix
from align.data.files.tables import Rows
from align.errors import UserError, first_line, suggest
from align.options.shared import DatasetOptions
from align.system.terminal import say

TRAINING = ("train",)
HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")

_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?)\b|[._~]", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    name: str
    rows: Rows


def tables(source: Any, options: DatasetOptions, splits: Sequence[str]) -> Iterator[Table]:
    """Yield a source's tables. From a source that has splits and names none, the first of `splits` is taken."""
    if isinstance(source, str):
        yield from _named(source, options, splits)
    elif isinstance(source, list) and source and all(isinstance(name, str) for name in source):
        for name in source:
            yield from _named(name, options, splits)
    else:
        yield _in_memory("data", source, None, splits)


def _named(name: str, options: DatasetOptions, splits: Sequence[str]) -> Iterator[Table]:
    base, _, split = name.rpartition(":")
    if Path(name).exists() or len(base) < 2 or not re.fullmatch(r"[\w.-]+", split):  # one letter is a drive
        base = name
        split = ""
    path = Path(base)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        yield _in_memory(name, _through_datasets(name, "load_from_disk", base), split, splits)
    elif path.is_dir():
        for file in _files(path, split, splits):
            yield Table(str(file), read_file(file, options))
    elif path.exists():
        if split:
            raise UserError(f"{name}: a single file has no splits.")
        yield Table(name, read_file(path, options))
    elif suffix(path) in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", base) or path.parent.is_dir():
        neighbours = (str(file) for file in path.parent.glob("*"))
        raise UserError(f"{name}: no such file or folder.{suggest(str(path), neighbours)}")
    else:
        yield _in_memory(name, _through_datasets(name, "load_dataset", *base.split(":")), split, splits)


def _through_datasets(name: str, loader: str, *arguments: str) -> Any:
    import datasets

    try:
        return getattr(datasets, loader)(*arguments)
    except Exception as error:
        raise UserError(f"{name} is neither a data file here nor a dataset that loads: {first_line(error)}") from error


def _files(folder: Path, split: str, splits: Sequence[str]) -> list[Path]:
    """Return a folder's data files. If their names mark splits, only one split's, so that no test row is trained."""
    found = {
        file: _words(str(file.relative_to(folder)))
        for file in sorted(folder.rglob("*"))
        if file.is_file() and suffix(file) in SUFFIXES and not any(map(_NOT_DATA.match, file.relative_to(folder).parts))
    }
    if not found:
        raise UserError(f"{folder} holds no data files ({', '.join(sorted(SUFFIXES))}).")
    files = []
    for name in [split] if split else splits:
        files = [file for file, words in found.items() if _words(name) <= words]
        if files:
            break
    if not files and not split:
        files = [file for file, words in found.items() if not words & {*TRAINING, *HELD_OUT}] or list(found)
    if not files:
        raise UserError(f"{folder} has no file with {split} in its name.")
    shards = {match[1] for file in files if (match := re.match(r"(.+)-\d{5}-of-\d{5}", file.name))}
    if len(shards) > 1:
        raise UserError(f"{folder} has the splits {', '.join(sorted(shards))}. Name one, as {folder}:{min(shards)}.")
    if len(files) < len(found):
        say(f"{folder}: reading {len(files)} of its {len(found)} files, from {files[0].name}. Others are other splits.")
    return files


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def _in_memory(name: str, source: Any, split: str | None, splits: Sequence[str]) -> Table:
    if isinstance(source, Mapping) and source and all(hasattr(part, "features") for part in source.values()):
        wanted = [split] if split else list(splits)
        if not split and len(source) == 1:  # its only split will do, whatever it is called
            wanted += source
        found = [each for each in wanted if each in source]
        if not found:
            raise UserError(f"{name} has no split {wanted[0]}. It has {', '.join(source)}: name one as NAME:SPLIT.")
        source = source[found[0]]
    elif split:
        raise UserError(f"{name}: this dataset has no splits.")
    if hasattr(source, "with_format"):
        return Table(name, enumerate(_dataset_rows(source), 1))
    if isinstance(source, Mapping | Iterator) or not isinstance(source, Iterable) or hasattr(source, "iloc"):
        raise UserError(f"--data must be a name, a Dataset or a list of dictionaries, not a {type(source).__name__}.")
    return Table(name, enumerate(source, 1))


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    from align.data.files.arrow_rows import BATCH_ROWS, arrow_rows

    if dataset.features is None:  # a stream of Python objects, which Arrow has not touched
        yield from dataset.with_format(None)
    else:
        for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
            yield from arrow_rows(batch)
