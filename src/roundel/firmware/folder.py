"""Writes an export's files: all or none, and never over one of the user's own."""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from roundel.errors import FileError
from roundel.files import reading, replacing
from roundel.firmware.text import MARK

#: A project may well have its own, and can do without the export's.
EXTRAS = ("main.c", "CMakeLists.txt")


def names_to_keep(folder: Path, name: str) -> list[str]:
    """The extras that the user has files in place of. Raises if they have one of the model's."""
    try:
        if folder.exists() and not folder.is_dir():
            raise FileError(f"cannot write to {folder}: it is not a folder")
        present = [file for file in (f"{name}.c", f"{name}.h", *EXTRAS) if (folder / file).exists()]
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}") from error
    foreign = [file for file in present if not _is_exported(folder / file)]
    for file in (file for file in foreign if file not in EXTRAS):
        raise FileError(
            f"{folder / file} exists, and roundel export did not write it",
            remedy="choose another folder, or another name with --name",
        )
    return foreign


def _is_exported(path: Path) -> bool:
    if not path.is_file():
        return False
    with reading(path) as file:
        return MARK.encode() in b" ".join(file.read(400).split())


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        if folder.exists():
            _write_files(folder, files)
            return
        destination = Path(os.path.realpath(folder))
        destination.parent.mkdir(parents=True, exist_ok=True)
        new = destination.with_name(f".roundel-{os.urandom(8).hex()}.tmp")
        try:
            new.mkdir()
            for name, content in files.items():
                (new / name).write_bytes(content)
            new.rename(destination)
        finally:
            shutil.rmtree(new, ignore_errors=True)
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror or error}") from error


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """No file takes its place until all have been written."""
    with ExitStack() as pending:
        for name, content in files.items():
            file = pending.enter_context(replacing(folder / name))
            file.write(content)
            file.flush()
