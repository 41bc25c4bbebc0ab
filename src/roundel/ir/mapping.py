"""Files that are mapped into memory, whose pages need not stay there once they have been read."""

import mmap

import numpy as np


class MappedFile(mmap.mmap):
    """Always read-only, so a page that is dropped comes back from the file."""


def drop_pages(part: object) -> None:
    """Takes an array or a view of bytes. If it lies in a mapped file, frees all that is read."""
    while isinstance(part, np.ndarray | memoryview):
        part = part.base if isinstance(part, np.ndarray) else part.obj
    if isinstance(part, MappedFile) and hasattr(mmap, "MADV_DONTNEED"):
        part.madvise(mmap.MADV_DONTNEED)
