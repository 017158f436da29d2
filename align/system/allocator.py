"""The memory allocator and the garbage collector. Their settings are the whole process's, so only the command line
changes them.
"""

import ctypes
import gc
import mmap
import os
import platform
from functools import cache
from pathlib import Path
from typing import Any


@cache
def glibc() -> ctypes.CDLL | None:
    """The C library, where it is the one whose allocator we know."""
    return ctypes.CDLL("libc.so.6") if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None


def release_freed_memory() -> None:
    """Hand back what glibc is keeping for reuse, before work that maps files and so cannot reuse it."""
    if libc := glibc():
        libc.malloc_trim(0)


class MappedFiles:
    """The files that this process has mapped. The pages of them that it has read count as its memory."""

    def __init__(self) -> None:
        self._libc = glibc()
        maps = Path("/proc/self/maps")
        rows = [line.split() for line in maps.read_bytes().splitlines()] if self._libc and maps.exists() else []
        of_files = [addresses.split(b"-") for addresses, _, _, _, inode, *_ in rows if inode != b"0"]
        self._ranges = [(int(start, 16), int(end, 16)) for start, end in of_files]

    def release(self, tensor: Any) -> None:
        """Let go of a tensor's pages, if it is a view of one of those files. They are read again if it is used."""
        start = tensor.data_ptr()
        end = start + tensor.nbytes
        is_in_a_file = tensor.is_cpu and any(low <= start and end <= high for low, high in self._ranges)
        first_page = start + -start % mmap.PAGESIZE
        size = (end - first_page) // mmap.PAGESIZE * mmap.PAGESIZE
        if self._libc and is_in_a_file and size > 0:
            self._libc.madvise(ctypes.c_void_p(first_page), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def keep_freed_memory() -> None:
    """Stop glibc from handing big blocks back to the kernel: touching them again costs a page fault every 4 KiB.

    Its lists of small blocks are turned off too. Those never merge, and so keep freed big ones from being reused.
    oneDNN keeps a kernel for each shape of product, wherever there is room, which does the same. So it may keep fewer.
    """
    for setting in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):  # torch's, and its own
        os.environ.setdefault(setting, "256")
    if libc := glibc():
        m_mxfast, m_trim_threshold, m_mmap_max = 1, -1, -4
        libc.mallopt(m_mxfast, 0)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)


def collect_garbage_less_often() -> None:
    """Imports and rows of data make millions of objects, and no garbage. Python would search them again and again."""
    gc.set_threshold(200_000, 50, 100)


def never_collect_imports() -> None:
    """Or the exit spends most of a second on them. Call it before a user's code loads, whose files must be closed."""
    gc.freeze()
