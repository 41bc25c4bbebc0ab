"""Allocates aligned memory for constants and arenas."""

import mmap
from contextlib import suppress

import numpy as np

from roundel.compiler.program import ALIGNMENT
from roundel.errors import RoundelError
from roundel.ir import Array

_HUGE_PAGE = 2 << 20


def aligned_bytes(size: int) -> Array:
    """Returns zeroed bytes. Large blocks ask for huge pages, which spread evenly over L2."""
    huge = size >= _HUGE_PAGE // 4 and hasattr(mmap, "MADV_HUGEPAGE")
    alignment = _HUGE_PAGE if huge else ALIGNMENT
    try:
        if huge:
            mapping = mmap.mmap(-1, size + 2 * alignment, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            unaligned = np.frombuffer(mapping, np.uint8)
        else:
            unaligned = np.zeros(size + alignment, np.uint8)
    except (MemoryError, OSError) as error:
        raise RoundelError(
            f"the model needs {size:,} bytes of memory, which are not free"
        ) from error
    start = -unaligned.ctypes.data % alignment
    return unaligned[start : start + size]
