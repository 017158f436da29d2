"""Which files in `model/` and `adapter/` are align's. Only those are ever deleted or overwritten.

A manifest in the folder lists them. A file that it does not list, or that has been edited since, is the user's.
"""

import itertools
import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from align.system.files import file_digest, flush, remove_empty_folders, replacing, to_json
from align.system.terminal import say

MANIFEST = ".align-files.json"
CARD = "README.md"
ADAPTER_ENTRY_POINT = "adapter_config.json"
ENTRY_POINTS = ("config.json", ADAPTER_ENTRY_POINT, "agent.json")  # nothing loads a folder that has none of these

# Where there is no manifest, as in format 1, these are the names that align writes.
_USUAL_NAMES = re.compile(
    r"(config|(generation|adapter|tokenizer)_config|tokenizer|special_tokens_map|added_tokens|vocab|align|agent)\.json"
    r"|(model(-\d{5}-of-\d{5})?|adapter_model|agent)\.safetensors|model\.safetensors\.index\.json"
    r"|chat_template\.jinja|merges\.txt|vocab\.txt|(tokenizer|spiece|spm)\.model"
)


def listed_files(folder: Path) -> dict[str, str] | None:
    """The digest of each file that align wrote, by its path in the folder. None where there is no manifest."""
    try:
        digests = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    present = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    return {name: digest for name, digest in digests.items() if name in present}


def own_files(folder: Path) -> list[Path]:
    """The files that align wrote, and that are still as it left them."""
    if (digests := listed_files(folder)) is None:
        return [file for file in folder.glob("*") if _USUAL_NAMES.fullmatch(file.name) and file.is_file()]
    return [folder / name for name, digest in digests.items() if _digest(folder / name) == digest]


def is_users(file: Path) -> bool:
    """Whether a file at the top of such a folder exists, and is not align's to replace."""
    return file.exists() and (listed_files(file.parent) or {}).get(file.name) != _digest(file)


def add_to_manifest(file: Path) -> None:
    """Count a file at the top of such a folder as align's."""
    digests = listed_files(file.parent) or _digests(own_files(file.parent), file.parent)
    _write_manifest(file.parent, digests | {file.name: _digest(file)})


def write_manifest(folder: Path, files: Iterable[Path]) -> None:
    """Count these files, and no others, as align's."""
    _write_manifest(folder, _digests(files, folder))


def is_complete(folder: Path) -> bool:
    """Whether the folder has an entry point, which is the last file to be installed."""
    return any((folder / name).is_file() for name in ENTRY_POINTS)


def has_own_weights(folder: Path) -> bool:
    """Whether the folder still has the weights that align wrote, all of them and unchanged."""
    with suppress(OSError, ValueError, TypeError):
        written = dict(json.loads((folder / MANIFEST).read_bytes()))
        weights = [name for name in written if name.endswith(".safetensors")]
        return is_complete(folder) and bool(weights) and all(_digest(folder / n) == written[n] for n in weights)
    return False


def remove_own_files(folder: Path) -> None:
    """Delete align's files. The entry point goes first, so that what a kill leaves is not taken for a model."""
    if not folder.is_dir():
        return
    for file in sorted(own_files(folder), key=lambda file: file.name not in ENTRY_POINTS):
        file.unlink()
    for name in ENTRY_POINTS:
        _set_aside(folder / name)
    if any(entry.name != MANIFEST for entry in folder.iterdir()):
        _write_manifest(folder, {})
    else:
        (folder / MANIFEST).unlink(missing_ok=True)
        remove_empty_folders(folder)


def install(draft: Path, folder: Path) -> None:
    """Replace align's files in the folder with the draft's. The user's files never leave the folder.

    The entry point comes last, so that a kill leaves no mixture of old and new weights that would load.
    """
    files = sorted((file for file in draft.rglob("*") if file.is_file()), key=lambda file: file.name in ENTRY_POINTS)
    for file in files:
        flush(file)
    digests = _digests(files, draft)
    remove_own_files(folder)
    folder.mkdir(exist_ok=True)
    for name in digests:
        _set_aside(folder / name)
    _write_manifest(folder, digests)
    for name in digests:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft / name, folder / name)


def _set_aside(file: Path) -> None:
    """Give another name to a file of the user's that has one which align needs."""
    if file.exists():
        names = (file.with_name(f"{file.name}.yours{number or ''}") for number in itertools.count())
        free = next(name for name in names if not name.exists())
        file.rename(free)
        say(f"{file} was not as align wrote it, and is kept as {free.name}.")


def _digests(files: Iterable[Path], folder: Path) -> dict[str, str]:
    return {file.relative_to(folder).as_posix(): _digest(file) for file in files}


def _digest(file: Path) -> str:
    return file_digest(file).hex()


def _write_manifest(folder: Path, digests: dict[str, str]) -> None:
    with replacing(folder / MANIFEST) as draft:
        draft.write_text(to_json(digests, indent=2), encoding="utf-8")
