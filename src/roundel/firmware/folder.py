"""Writes an export's files atomically, and never overwrites a file that the user wrote."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from roundel.errors import FileError
from roundel.files import failing_as, reading, write_files
from roundel.firmware.blob import MAGIC, identity_of
from roundel.firmware.text import MARK, is_sealed

#: Optional files. If the project has its own, those are kept.
_EXTRAS = ("main.c", "CMakeLists.txt")
#: This exceeds the size of main.c for a model with thousands of outputs.
_MOST_EXTRA_BYTES = 1 << 20


class ExistingFiles(NamedTuple):
    """What an export finds already in its folder."""

    #: The extras that the user has written or edited.
    kept: list[str]
    #: The identity hash of an earlier export's blob.
    identity: bytes | None

    def notes(self, blob: bytes | None) -> Iterator[str]:
        for file in self.kept:
            yield f"{file} was there already, and is left as it is."
        if blob and self.identity not in (None, identity_of(blob)):
            yield "The code has changed, so firmware from the earlier export will refuse this blob."


def inspect_folder(folder: Path, name: str, *, with_blob: bool) -> ExistingFiles:
    """Inspects the folder, and raises if the export would overwrite a file of the user's."""
    sources, blob = (f"{name}.c", f"{name}.h"), f"{name}.weights"
    with failing_as(f"cannot write to {folder}"):
        if folder.exists() and not folder.is_dir():
            raise FileError(f"cannot write to {folder}: it is not a folder")
        heads = {
            file: _head(folder / file, _MOST_EXTRA_BYTES if file in _EXTRAS else 400)
            for file in (*sources, blob, *_EXTRAS)
            if (folder / file).exists()
        }
    marks = dict.fromkeys(sources, MARK.encode()) | ({blob: MAGIC} if with_blob else {})
    for file, mark in marks.items():
        if heads.get(file) and mark not in b" ".join(heads[file].split()):
            raise FileError(
                f"{folder / file} exists, and roundel export did not write it",
                remedy="choose another folder, or another name with --name",
            )
    extras = {file: heads[file].decode(errors="replace") for file in _EXTRAS if file in heads}
    kept = [file for file, text in extras.items() if not is_sealed(text)]
    return ExistingFiles(kept, identity_of(heads[blob]) if heads.get(blob) else None)


def _head(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with reading(path) as file:
        return file.read(size)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    write_files(folder, {name: [content] for name, content in files.items()})
