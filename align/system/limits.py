"""How much memory and disk this machine, or the container on it, allows."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")


def host_memory() -> int:
    """Return the machine's bytes of memory, or fewer if a container or a job's scheduler has set a limit."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or says "max"
            limits.append(int(file.read_bytes()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Yield where Linux would keep the limit of this process's control group, and of each group above it."""
    lines = OWN_GROUPS.read_text(encoding="utf-8").splitlines() if OWN_GROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):  # cgroups v1
                yield GROUPS / "memory" / folder / "memory.limit_in_bytes"


def free_disk(path: Path) -> int:
    """Return the free bytes on the disk where this path is, or will be."""
    path = path.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
