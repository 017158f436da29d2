"""Storing tensors that are divided among processes, each writing its own parts.

The files are safetensors, through `torch.distributed.checkpoint`. That module's default format would unpickle.
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from align.errors import UserError, first_line
from align.system import processes

FILE_BYTES = 2**26  # of whole tensors. The writer holds two copies of a file in memory


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """Gather a tensor, if it is sharded. Every process must call this, and only the main one gets the result."""
    if not is_sharded(tensor):
        return tensor
    full = tensor.full_tensor()
    return full.cpu() if processes.is_main() else torch.empty(0)


def write_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Every process must call this, and see the same folder."""
    import torch.distributed.checkpoint as dcp

    file_numbers = {}
    filled = 0
    for key, tensor in tensors.items():
        file_numbers[key] = 1 + filled // FILE_BYTES
        filled += tensor.numel() * tensor.element_size()
    writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    try:
        dcp.save(dict(tensors), storage_writer=writer)
    except dcp.CheckpointException as error:
        raise UserError(f"{folder} cannot be written. Is the disk full?") from error


class ShardFolder:
    """Reads what `write_shards` wrote, on any number of processes."""

    def __init__(self, folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        self.folder = folder
        self._reader = cast(Any, dcp.HuggingFaceStorageReader(str(folder)))
        try:
            self._metadata = self._reader.read_metadata()
        except Exception as error:
            raise self._damaged(first_line(error)) from error
        self._reader.read_metadata = lambda: self._metadata  # or each load would open every file again

    def stored(self, key: str, shape: list[int]) -> "StoredShards":
        """Raise unless the files hold all of this tensor. The library would leave a missing part as it was."""
        found = self._metadata.state_dict_metadata.get(key)
        if found is None or sum(math.prod(chunk.sizes) for chunk in found.chunks) != math.prod(shape):
            raise self._damaged("some of its files are missing")
        return StoredShards(self, key)

    def read(self, key: str, target: Tensor) -> None:
        import torch.distributed.checkpoint as dcp

        with warnings.catch_warnings(action="ignore"):  # that the processes do not consult each other
            dcp.load({key: target}, storage_reader=self._reader, no_dist=True)

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"{self.folder} is damaged ({cause}). --restart begins afresh.")


@dataclass(frozen=True)
class StoredShards:
    """A tensor that stays in its files until it is read."""

    folder: ShardFolder
    key: str

    def read_into(self, target: Tensor) -> None:
        """Of a sharded target, only this process's part is read."""
        self.folder.read(self.key, target)
