"""The one process-wide setting, which only the command line may change."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from handing big blocks back to the kernel: touching them again costs a page fault every 4 KiB."""
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)
