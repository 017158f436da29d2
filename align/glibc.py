"""The C library, where it is the one whose allocator we know."""

import ctypes
import platform


def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL("libc.so.6") if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None
