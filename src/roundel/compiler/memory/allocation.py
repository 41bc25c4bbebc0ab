"""Allocates aligned memory for constants and arenas."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from roundel.compiler.program import ALIGNMENT
from roundel.errors import RoundelError
from roundel.ir import Array

_HUGE_PAGE = 2 << 20


def aligned_bytes(size: int) -> Array:
    """Returns zeroed bytes. Large blocks ask for huge pages, which spread evenly over L2."""
    with _needing(size):
        if size < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
            return _aligned_part(np.zeros(size + ALIGNMENT, np.uint8), size, ALIGNMENT)
        mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return _aligned_part(np.frombuffer(mapping, np.uint8), size, _HUGE_PAGE)


def recycled_bytes(size: int) -> Array:
    """Returns uninitialized bytes from the heap, which unlike new pages cost no page faults."""
    with _needing(size):
        return _aligned_part(np.empty(size + ALIGNMENT, np.uint8), size, ALIGNMENT)


def _aligned_part(padded: Array, size: int, alignment: int) -> Array:
    start = -padded.ctypes.data % alignment
    return padded[start : start + size]


@contextmanager
def _needing(size: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        raise RoundelError(
            f"the model needs {size:,} bytes of memory, which are not free"
        ) from error
