"""Loads a file's bytes: a small file is read, and a large one is mapped from a private copy."""

import io
import os
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from roundel.errors import FileError
from roundel.files import PathLike, reading
from roundel.formats.snapshot import mapped_snapshot

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Content: TypeAlias = bytes | memoryview

MAP_FROM_BYTES = 256 << 20


def read_content(path: PathLike) -> Content:
    with reading(path) as file:
        return read_whole_file(file, b"")


def read_whole_file(file: BinaryIO, header: bytes, *, mapped: bool = False) -> Content:
    """Returns the whole file, whose `header` was already read. Later writes do not affect it."""
    if not file.seekable():
        return header + file.read()
    before = os.fstat(file.fileno())
    is_large = before.st_size >= (1 if mapped else MAP_FROM_BYTES)
    content = (mapped_snapshot(file, before.st_size) if is_large else None) or _read_all(file)
    after = os.fstat(file.fileno())
    was_written = (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns)
    if was_written or content[: len(header)] != header:
        raise FileError(
            f"{file.name} changed while it was being read", remedy="try again once it is written"
        )
    return content


def _read_all(file: BinaryIO) -> bytes:
    # Going to the end drops what is buffered, which may be older than the file.
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        return file.read()
    except MemoryError as error:
        raise FileError(
            f"{file.name} has {size:,} bytes, which fit neither in memory nor in a temporary file",
            remedy="set TMPDIR to a folder with more room",
        ) from error


def as_stream(content: Content) -> io.BufferedReader:
    """Returns a file object over the content. Unlike `io.BytesIO`, it does not copy a mapping."""
    return io.BufferedReader(_Stream(memoryview(content)))


class _Stream(io.RawIOBase):
    def __init__(self, content: memoryview) -> None:
        self._content = content
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, len(self._content))[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        target = memoryview(buffer)
        piece = self._content[self._position : self._position + len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
