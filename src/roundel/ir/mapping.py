"""Releases the pages of memory-mapped model files once their weights have been read."""

import mmap

import numpy as np


class MappedFile(mmap.mmap):
    """A read-only mapping, so a dropped page is simply read from the file again."""


def drop_pages(part: object) -> None:
    """If an array or memoryview lies in a mapped file, drops all of that file's pages."""
    while isinstance(part, np.ndarray | memoryview):
        part = part.base if isinstance(part, np.ndarray) else part.obj
    if isinstance(part, MappedFile) and hasattr(mmap, "MADV_DONTNEED"):
        part.madvise(mmap.MADV_DONTNEED)
