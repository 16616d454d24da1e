"""How memory is allocated, and telling a lack of it from other errors."""

import ctypes
import platform
import re

import torch

# Only torch's own GPU allocator has an exception class. The CPU's, the driver, cuDNN and cuBLAS raise RuntimeError.
_MESSAGES = re.compile("out of memory|can't allocate memory|ALLOC(ATION)?_FAILED")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # see mallopt(3)


def keep_freed_memory() -> None:
    """By default glibc returns a pass's activations to the system, and the next pass faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # its documented upper limit
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_MESSAGES.search(str(error)))
