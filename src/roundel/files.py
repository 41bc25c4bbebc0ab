"""File access with errors that name the path, and writes that are all or nothing."""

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

#: Starts the name of a file that is not in its place yet. Only a killed process leaves one.
UNFINISHED_PREFIX = ".roundel-"


@contextmanager
def failing_as(problem: str, remedy: str = "") -> Iterator[None]:
    """Turns an OSError into a FileError that says `problem`, and then the system's reason."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{problem}: {error.strerror or error}", remedy=remedy) from error


def keeping_aside(what: str) -> AbstractContextManager[None]:
    """For a block that writes `what` to a temporary file."""
    remedy = "set TMPDIR to a folder with more room"
    return failing_as(f"cannot keep {what} in a temporary file", remedy)


def inner_path(name: str) -> str | None:
    """A path that one file gives for another, with `/` and without `..`.

    None if it would leave their folder on any system. Links are not looked at.
    """
    path = posixpath.normpath(name.replace("\\", "/"))
    return None if re.match(r"/|\.\.(/|$)|[A-Za-z]:", path) else path


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    with failing_as(f"cannot read {path}"), Path(path).open("rb") as file:
        yield file


@contextmanager
def replacing(path: PathLike, *, private: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only if the block completes.

    It keeps the old file's permissions and follows links, unless it is `private` to the user.
    """
    draft = _Draft(path, private=private)
    try:
        with draft.written() as file:
            yield file
        with failing_as(f"cannot write {path}"):
            draft.new.replace(draft.destination)
    finally:
        _remove(draft.new)


def write_files(folder: PathLike, files: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    """Writes all the files, each from its pieces, or else leaves everything as it was.

    Missing folders are made. Old files are treated as by `replacing`.
    """
    drafts = [_Draft(Path(folder, name)) for name in files]
    with failing_as(f"cannot write in {folder}"), ExitStack() as undo:
        # Each step's undoing comes before the step, since Ctrl-C may fall between the two.
        for draft, pieces in zip(drafts, files.values(), strict=True):
            for missing in reversed([f for f in draft.destination.parents if not f.exists()]):
                undo.callback(_remove, missing)
                missing.mkdir(exist_ok=True)
            undo.callback(_remove, draft.new)
            with draft.written() as file:
                file.writelines(pieces)
        for draft in drafts:
            if draft.destination.exists():
                undo.callback(draft.restore_old)
                draft.destination.replace(draft.old)
            else:
                undo.callback(_remove, draft.destination)
            draft.new.replace(draft.destination)
        undo.pop_all()
    for draft in drafts:
        _remove(draft.old)


class _Draft:
    """A file that is written beside its destination, under a name of its own."""

    def __init__(self, path: PathLike, *, private: bool = False) -> None:
        self._path, self._private = path, private
        self.destination = Path(path if private else os.path.realpath(path))
        self.new = self.destination.parent / f"{UNFINISHED_PREFIX}{os.urandom(8).hex()}.tmp"
        #: Where the file that it replaces waits, while that may still be undone.
        self.old = self.new.with_suffix(".old")

    @contextmanager
    def written(self) -> Iterator[BinaryIO]:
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
    """A file or an empty folder, if it is there and may be removed."""
    with suppress(OSError):
        (path.rmdir if path.is_dir() else path.unlink)()
