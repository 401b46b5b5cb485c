"""Process-wide allocator settings. Commands and the training functions apply them; importing hdgan does not."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
# glibc's default, and the limits to which its two thresholds rise in a process that frees large blocks.
GLIBC_SETTINGS = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}

_is_keeping_memory = False


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the kernel: faulting them in again is half of a CPU step."""
    _set_memory_retention(True)


@contextmanager
def keep_freed_memory_temporarily() -> Iterator[None]:
    """Apply `keep_freed_memory` within the block, and release the retained memory after it."""
    was_keeping_memory = _is_keeping_memory
    _set_memory_retention(True)
    try:
        yield
    finally:
        _set_memory_retention(was_keeping_memory)


def _set_memory_retention(is_enabled: bool) -> None:
    global _is_keeping_memory
    if is_enabled != _is_keeping_memory and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for parameter, value in ({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1} if is_enabled else GLIBC_SETTINGS).items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
    _is_keeping_memory = is_enabled
