"""Maps a private copy of a file, which no other program can overwrite or truncate.

A mapping of the file itself would change with the file, even if it were copy-on-write, and
reading past the end of a truncated one raises SIGBUS.
"""

import errno
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from roundel.ir.locks import importing
from roundel.ir.mapping import MappedFile

#: Unlike /tmp, this is not kept in RAM.
_FOLDER_ON_DISK = "/var/tmp"
_COPIED_AT_ONCE = 1 << 20


def mapped_snapshot(file: BinaryIO, size: int) -> memoryview | None:
    """Maps an unnamed copy that lasts as long as its views, or returns None if there is no room."""
    with importing():
        import shutil
        import tempfile

    folders = [] if os.environ.get("TMPDIR") else [_FOLDER_ON_DISK]
    for folder in (*folders, None):
        with suppress(OSError), tempfile.TemporaryFile(dir=folder) as copy:
            extents = list(_extents(file, size))
            needed = sum(end - start for start, end in extents)
            if needed < shutil.disk_usage(folder or tempfile.gettempdir()).free:
                copy.truncate(size)
                for start, end in extents:
                    _copy_range(file, copy, start, end)
                copy.flush()
                return memoryview(MappedFile(copy.fileno(), 0, access=mmap.ACCESS_READ))
    return None


def _extents(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """Yields the ranges that hold data, so that the holes of a sparse file cost nothing."""
    end = 0
    while end < size:
        try:
            start = file.seek(end, os.SEEK_DATA)
            end = file.seek(start, os.SEEK_HOLE)
        except (AttributeError, OSError) as error:
            if getattr(error, "errno", None) == errno.ENXIO:
                return
            # The system or the file system does not report holes.
            start, end = end, size
        yield start, min(end, size)


def _copy_range(file: BinaryIO, copy: BinaryIO, start: int, end: int) -> None:
    # Within one file system Linux copies by itself, and on Btrfs and XFS only shares the blocks.
    with suppress(AttributeError, OSError):
        while start < end and (
            copied := os.copy_file_range(file.fileno(), copy.fileno(), end - start, start, start)
        ):
            start += copied
    file.seek(start)
    copy.seek(start)
    while start < end and (piece := file.read(min(end - start, _COPIED_AT_ONCE))):
        start += copy.write(piece)
