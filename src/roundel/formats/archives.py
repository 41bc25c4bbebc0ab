"""Reads untrusted zip archives, with a bound on what each entry can expand to."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from roundel.errors import FileError
from roundel.formats import content as contents
from roundel.formats.content import Content, as_stream
from roundel.ir.mapping import drop_pages

# The exceptions by which `zipfile` reports a damaged archive.
ZIP_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)
# The part of an entry's header that precedes its name, ending in the lengths of what follows.
_LOCAL_HEADER = struct.Struct("<26xHH")
_CHECKED_AT_ONCE = 1 << 20


@contextmanager
def opened_archive(content: Content, role: str) -> Iterator["Archive"]:
    """Opens an archive in memory. `role` is what an error about damage calls it."""
    try:
        with zipfile.ZipFile(as_stream(content)) as directory:
            yield Archive(content, directory)
    except ZIP_DAMAGE as error:
        raise FileError(f"{role} is damaged: {error!s:.200}") from error


def open_entry(directory: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    # The library sets no bound on what the other methods expand to.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileError(
            f"{entry.filename!r} is compressed by method {entry.compress_type}",
            remedy="zip it with the usual method, deflate",
        )
    return directory.open(entry)


class Archive:
    def __init__(self, content: Content, directory: zipfile.ZipFile) -> None:
        self._content = content
        self._directory = directory
        self.entries = directory.infolist()

    def read(self, entry: zipfile.ZipInfo) -> Content:
        """Returns at most the entry's stated size, as a view if it is large and uncompressed."""
        with open_entry(self._directory, entry) as member:
            if entry.compress_type or entry.file_size < contents.MAP_FROM_BYTES:
                # Asking for one byte more reaches the end, where the checksum is compared.
                return member.read(entry.file_size + 1)
            # This only compares the checksum.
            while member.read(_CHECKED_AT_ONCE):
                drop_pages(self._content)
        name_and_extra = _LOCAL_HEADER.unpack_from(self._content, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(name_and_extra)
        return memoryview(self._content)[start : start + entry.file_size]
