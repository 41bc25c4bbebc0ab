"""Tells from a file's status that it has not changed, without reading it, as git's index does."""

import os
import time
from typing import NamedTuple

#: A file that changed this recently may change again within the same tick of the system's clock.
SETTLED_NANOSECONDS = 100_000_000
_COARSE_TICK_NANOSECONDS = 10_000_000


class FileIdentity(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    #: The time of the last change of any kind, which no program can set back.
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileIdentity":
        return cls(
            status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )


def reliable_identity(status: os.stat_result) -> FileIdentity | None:
    """Returns the identity of a file that is about to be read, if any later change will alter it.

    Coarse times are not trusted. They come from FAT, or from an image such as SquashFS, whose next
    version may have the same ones. On Windows, `st_ctime` is the time of creation.
    """
    is_settled = status.st_ctime_ns < time.time_ns() - SETTLED_NANOSECONDS
    is_precise = os.name == "posix" and status.st_ctime_ns % _COARSE_TICK_NANOSECONDS
    return FileIdentity.of(status) if is_settled and is_precise else None
