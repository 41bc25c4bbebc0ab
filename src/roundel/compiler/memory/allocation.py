"""Allocates aligned memory for constants and arenas."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from roundel.compiler.program import ALIGNMENT
from roundel.errors import RoundelError
from roundel.ir import Array

_HUGE_PAGE = 2 << 20
_NO_BYTES = ctypes.c_char * 0


def aligned_bytes(size: int) -> Array:
    """Returns zeroed bytes. Large blocks ask for huge pages, which spread evenly over L2."""
    try:
        if size < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
            return _aligned_part(np.zeros(size + ALIGNMENT, np.uint8), size, ALIGNMENT)
        mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (MemoryError, OSError) as error:
        raise _not_free(size) from error
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return _aligned_part(np.frombuffer(mapping, np.uint8), size, _HUGE_PAGE)


def recycled_bytes(size: int) -> Array:
    """Returns uninitialized bytes from the heap, which unlike new pages cost no page faults."""
    try:
        return _aligned_part(np.empty(size + ALIGNMENT, np.uint8), size, ALIGNMENT)
    except MemoryError as error:
        raise _not_free(size) from error


def address_of(block: Array) -> int:
    """Returns a writable block's address, without building NumPy's slow `ctypes` object."""
    return ctypes.addressof(_NO_BYTES.from_buffer(block.data))


def _aligned_part(padded: Array, size: int, alignment: int) -> Array:
    start = -address_of(padded) % alignment
    return padded[start : start + size]


def _not_free(size: int) -> RoundelError:
    return RoundelError(f"the model needs {size:,} bytes of memory, which are not free")
