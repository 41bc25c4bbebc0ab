"""Writes an export's files atomically, and never loses what the user wrote or edited.

Sources and weights must match the model, so an edited one is replaced, and kept under another name.
Examples and build files are the user's to adapt, so an edited one stays.
"""

import zlib
from collections.abc import Iterable, Mapping
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import NamedTuple

from roundel.errors import FileError
from roundel.files import failing_as, reading, write_files
from roundel.firmware import blob
from roundel.firmware.relocatable import image
from roundel.firmware.text import MARK, is_sealed

#: What the start of an export's own file holds, by the file's suffix.
_MARKS = {".c": MARK.encode(), ".h": MARK.encode(), ".weights": blob.MAGIC, ".image": image.MAGIC}
_HEAD_BYTES = 400
#: This exceeds the size of main.c for a model with thousands of outputs.
_MOST_EXTRA_BYTES = 1 << 20
#: An editor or Git may change the ends of lines, or add a byte order mark.
_NOT_CHECKSUMMED = b"\r\n\xef\xbb\xbf"


class Written(NamedTuple):
    files: list[Path]
    notes: list[str]


def check_folder(folder: Path, files: Iterable[str]) -> None:
    """Raises if one of these files of an export would overwrite one that the user wrote."""
    with failing_as(f"cannot write to {folder}"):
        if folder.exists() and not folder.is_dir():
            raise FileError(f"cannot write to {folder}: it is not a folder")
        for path in (folder / file for file in files):
            head = b" ".join(_read(path, _HEAD_BYTES).split())
            if head and _MARKS.get(path.suffix, b"") not in head:
                raise FileError(
                    f"{path} exists, and roundel export did not write it",
                    remedy="choose another folder, or another name with --name",
                )


def write_folder(folder: Path, files: Mapping[str, bytes]) -> Written:
    """Writes the files. Those that come sealed are not written over an edited one."""
    extras = [file for file, content in files.items() if _is_unedited_extra(content)]
    check_folder(folder, (file for file in files if file not in extras))
    contents: dict[str, list[bytes]] = {}
    notes = []
    with failing_as(f"cannot write to {folder}"):
        for file, content in files.items():
            path = folder / file
            if file in extras:
                if path.exists() and not _is_unedited_extra(_read(path, _MOST_EXTRA_BYTES)):
                    notes.append(f"{file} was there already, and is left as it is.")
                else:
                    contents[file] = [content]
                continue
            is_source = path.suffix in (".c", ".h")
            contents[file] = [content, _checksum_line(content)] if is_source else [content]
            if path.suffix not in _MARKS or not (old := _read(path)):
                continue
            if not _is_unedited(path.suffix, old):
                contents[backup := _backup_name(folder, file)] = [old]
                notes.append(f"{file} may have been edited, so the old one is now {backup}.")
            if path.suffix == ".weights" and blob.identity_of(old) != blob.identity_of(content):
                notes.append(
                    "The code has changed, so firmware from the earlier export will refuse this "
                    "blob."
                )
    write_files(folder, contents)
    return Written([folder / file for file in contents], notes)


def _read(path: Path, size: int = -1) -> bytes:
    if not path.is_file():
        return b""
    with reading(path) as file:
        return file.read(size)


def _is_unedited_extra(content: bytes) -> bool:
    return len(content) <= _MOST_EXTRA_BYTES and is_sealed(content.decode(errors="replace"))


def _checksum_line(source: bytes) -> bytes:
    checksum = zlib.crc32(source.translate(None, _NOT_CHECKSUMMED))
    return b"\n/* An export keeps a copy if this checksum shows an edit: %08x */\n" % checksum


def _is_unedited(suffix: str, content: bytes) -> bool:
    if suffix == ".weights":
        return blob.is_intact(content)
    if suffix == ".image":
        return image.is_intact(content)
    source, _, last = content.rstrip().rpartition(b"\n")
    return last == _checksum_line(source).strip()


def _backup_name(folder: Path, file: str) -> str:
    names = (f"{file}.edited{number if number > 1 else ''}" for number in count(1))
    return next(name for name in names if not lexists(folder / name))
