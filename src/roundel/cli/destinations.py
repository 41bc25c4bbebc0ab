"""Checks of where a command is to write, made before the long work and not after it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from roundel.errors import FileError, OptionError

MODEL = ".circle", ".tflite", ".recipe"
PAGE = ".html", ".htm"


def expect_destination(
    path: Path | None, content: str, *suffixes: str, keep: Iterable[Path | None] = ()
) -> None:
    """The suffixes keep a slip of the arguments from putting one kind of file in another's place.

    `keep` are the files that the result could not stand in for.
    """
    if path is None:
        return
    if suffixes and path.suffix.lower() not in suffixes:
        listed = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise OptionError(
            f"cannot write the {content} to {path}", remedy=f"end its name in {listed}"
        )
    if not os.path.isdir(path.parent):  # noqa: PTH112 (Path raises for too long a name)
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")
    for source in filter(None, keep):
        with suppress(OSError):
            if path.samefile(source):
                raise OptionError(
                    f"writing the {content} to {path} would destroy an input",
                    remedy="choose another name",
                )
