"""Reads and writes files, with errors that name the path and with atomic replacement."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias

from roundel.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]

#: The prefix of temporary files that await their rename. Only a killed process leaves one.
UNFINISHED_PREFIX = ".roundel-"


@contextmanager
def failing_as(problem: str, remedy: str = "") -> Iterator[None]:
    """Turns an OSError into a FileError that says `problem`, and then the system's reason."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{problem}: {error.strerror or error}", remedy=remedy) from error


def temporary_file_errors(what: str) -> AbstractContextManager[None]:
    """Reports a failure to write `what` to a temporary file as a FileError."""
    remedy = "set TMPDIR to a folder with more room"
    return failing_as(f"cannot keep {what} in a temporary file", remedy)


def inner_path(name: str) -> str | None:
    """Normalizes a relative path that one file gives for another, to use `/` and no `..`.

    Returns None if the path would leave their folder on any system. Links are not resolved.
    """
    path = posixpath.normpath(name.replace("\\", "/"))
    return None if re.match(r"/|\.\.(/|$)|[A-Za-z]:", path) else path


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    with failing_as(f"cannot read {path}"), Path(path).open("rb") as file:
        yield file


@contextmanager
def replacing(path: PathLike, *, private: bool = False) -> Iterator[BinaryIO]:
    """Opens a temporary file that atomically replaces `path` if the block completes.

    It keeps the old file's permissions and follows links, unless it is `private` to the user.
    """
    staged = _StagedFile(path, private=private)
    try:
        with staged.open_new() as file:
            yield file
        with failing_as(f"cannot write {path}"):
            staged.new.replace(staged.destination)
    finally:
        _remove(staged.new)


def write_files(folder: PathLike, files: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    """Writes all the files as one transaction: on a failure, everything is left as it was.

    Missing folders are made. Old files are treated as by `replacing`.
    """
    staged_files = [_StagedFile(Path(folder, name)) for name in files]
    with failing_as(f"cannot write in {folder}"), ExitStack() as undo:
        # Each rollback is registered before its step, since Ctrl-C may fall between the two.
        for staged, pieces in zip(staged_files, files.values(), strict=True):
            for missing in reversed([f for f in staged.destination.parents if not f.exists()]):
                undo.callback(_remove, missing)
                missing.mkdir(exist_ok=True)
            undo.callback(_remove, staged.new)
            with staged.open_new() as file:
                file.writelines(pieces)
        for staged in staged_files:
            if staged.destination.exists():
                undo.callback(staged.restore_old)
                staged.destination.replace(staged.old)
            else:
                undo.callback(_remove, staged.destination)
            staged.new.replace(staged.destination)
        undo.pop_all()
    for staged in staged_files:
        _remove(staged.old)


class _StagedFile:
    """A temporary file beside its destination, which it will replace."""

    def __init__(self, path: PathLike, *, private: bool = False) -> None:
        self._path, self._private = path, private
        self.destination = Path(path if private else os.path.realpath(path))
        self.new = self.destination.parent / f"{UNFINISHED_PREFIX}{os.urandom(8).hex()}.tmp"
        #: The backup of the replaced file, which is kept until the transaction commits.
        self.old = self.new.with_suffix(".old")

    @contextmanager
    def open_new(self) -> Iterator[BinaryIO]:
        opener = partial(os.open, mode=0o600 if self._private else 0o666)
        with failing_as(f"cannot write {self._path}"):
            if self.destination.exists() and not self.destination.is_file():
                raise FileError(f"cannot write {self._path}: it is not a regular file")
            with open(self.new, "x+b", opener=opener) as file:
                yield file
            if self.destination.exists() and not self._private:
                self.new.chmod(self.destination.stat().st_mode)

    def restore_old(self) -> None:
        if self.old.exists():
            self.old.replace(self.destination)


def _remove(path: Path) -> None:
    """Removes a file or an empty folder, and ignores any failure."""
    with suppress(OSError):
        (path.rmdir if path.is_dir() else path.unlink)()
