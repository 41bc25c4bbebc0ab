"""A file's bytes in memory: copied if they are few, and otherwise mapped."""

import io
import mmap
import os
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from roundel.files import PathLike, reading
from roundel.ir.mapping import MappedFile

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Content: TypeAlias = bytes | memoryview

# Overwriting a mapped file kills the process, so only files too large to copy are mapped.
MAP_FROM_BYTES = 256 << 20


def read_content(path: PathLike) -> Content:
    with reading(path) as file:
        return rest_of(file, b"")


def rest_of(file: BinaryIO, header: bytes, *, mapped: bool = False) -> Content:
    """All of a file, of which `header` has been read already."""
    if os.fstat(file.fileno()).st_size >= (1 if mapped else MAP_FROM_BYTES):
        return memoryview(MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ))
    if not file.seekable():
        return header + file.read()
    file.seek(0)
    return file.read()


def as_stream(content: Content) -> io.BufferedReader:
    """Unlike `io.BytesIO`, this does not copy a mapped file."""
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
