"""Reads and writes the zip archive of labels that TFLite's metadata tools append to a model."""

import io
import zipfile
from collections.abc import Sequence

from roundel.errors import FileError
from roundel.formats.archives import opened_archive
from roundel.formats.content import Content

MAX_ATTACHED_BYTES = 256 << 20
_END_RECORD = b"PK\x05\x06"
_END_RECORD_BYTES = 22


def read_attachments(content: Content) -> tuple[tuple[str, bytes], ...]:
    # Those tools write no archive comment, so the end record has a fixed place. Searching for it
    # would also find it by chance among the weights.
    if content[-_END_RECORD_BYTES:][:4] != _END_RECORD:
        return ()
    with opened_archive(content, "its attached zip archive") as archive:
        check_attached_size(sum(entry.file_size for entry in archive.entries))
        return tuple((entry.filename, bytes(archive.read(entry))) for entry in archive.entries)


def check_attached_size(total: int) -> None:
    if total > MAX_ATTACHED_BYTES:
        raise FileError(f"its attached files pass the limit of {MAX_ATTACHED_BYTES >> 20} MiB")


def attached_archive(attachments: Sequence[tuple[str, bytes]], start: int) -> bytes:
    """Returns the archive to append at byte `start`. Its offsets count from the file's start."""
    if not attachments:
        return b""
    tail = _Tail(start)
    with zipfile.ZipFile(tail, "w") as archive:
        for name, content in attachments:
            archive.writestr(zipfile.ZipInfo(name), content)
    return tail.getvalue()


class _Tail(io.BytesIO):
    """The end of a file, whose first `start` bytes are elsewhere."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, position: int, _whence: int = io.SEEK_SET, /) -> int:
        """The zipfile module seeks only from the start when it writes."""
        return self._start + super().seek(position - self._start)
