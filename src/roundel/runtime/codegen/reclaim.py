"""Delays collecting and returning memory during a compile or a calibration, until its end."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

#: Parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
#: Left alone, glibc raises the second up to this as blocks are freed, and the first to twice it.
_MAX_MMAP_THRESHOLD = 32 << 20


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
    _call_glibc("malloc_trim", ctypes.c_size_t(0))


@contextmanager
def reusing_freed_pages() -> Iterator[None]:
    """Keeps the pages of one run's outputs for the next, since faulting them in doubles a run."""
    _call_glibc("mallopt", _MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
    _call_glibc("mallopt", _TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        _call_glibc("mallopt", _TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD)
        _call_glibc("malloc_trim", ctypes.c_size_t(0))


def _call_glibc(name: str, *arguments: object) -> None:
    """Calls a function of glibc's allocator, if that is the one in use."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None)[name](*arguments)
