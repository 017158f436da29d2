"""Writing a model's weights in Transformers' format a file at a time, so that they are never all in memory."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from align.stored.load_errors import quietly
from align.system import processes

FILE_BYTES = 560 * 2**20  # unless a layer or a matrix is larger. A model of 135M weights is one file
FP32 = 4  # bytes

_LAYER = re.compile(r".*?\.\d+\.")


def write_weights(stock: Any, tensors: Mapping[str, Tensor], value: Callable[[Tensor], Tensor], folder: Path) -> None:
    """Save a model with the `value` of each of its tensors, by these names. Every process must call this."""
    files = _by_file(tensors)
    drafts = [folder / f"part-{number}" for number in range(len(files))]
    for names, draft in zip(files, drafts, strict=True):
        values = {tensor: value(tensor) for tensor in dict.fromkeys(tensors[name] for name in names)}
        if processes.is_main():
            with quietly():
                stock.save_pretrained(folder, state_dict={name: values[tensors[name]] for name in names})
            (folder / SAFE_WEIGHTS_NAME).rename(draft)
        del values
    if processes.is_main():
        _name_files(drafts, folder)


def _by_file(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Divide the names among files. Tied weights stay together, and so does a layer, which saving may rearrange."""
    groups: dict[str, list[str]] = {}
    group_of: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        layer = _LAYER.match(name)
        is_large = FP32 * tensor.numel() > FILE_BYTES / 8
        own_group = layer[0] if layer else name if is_large else ""
        groups.setdefault(group_of.setdefault(tensor, own_group), []).append(name)
    files: list[list[str]] = []
    room = 0
    for names in groups.values():
        size = FP32 * sum(tensor.numel() for tensor in {tensors[name] for name in names})
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1] += names
        room -= size
    return files


def _name_files(drafts: list[Path], folder: Path) -> None:
    if len(drafts) == 1:
        drafts[0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, draft in enumerate(drafts, 1):
        file = draft.rename(folder / f"model-{number:05d}-of-{len(drafts):05d}.safetensors")
        total_size += file.stat().st_size
        with safetensors.safe_open(file, "pt") as stored:
            weight_map |= dict.fromkeys(stored.keys(), file.name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
