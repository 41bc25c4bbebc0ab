"""Keeps the garbage collector out of a compile, and then gives the compiler's memory back."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def reclaiming_memory() -> Iterator[None]:
    """Compiling makes many objects and little garbage, so collecting would add a third to it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if was_enabled:
            # All that the block made is still in the youngest generation.
            gc.collect(0)
    finally:
        if was_enabled:
            gc.enable()
    _trim_heap()


def _trim_heap() -> None:
    """Returns freed pages to the system. Only glibc keeps them, and only it has this function."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
