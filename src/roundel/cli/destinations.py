"""Checks a command's output paths before the long work starts."""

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
    """Checks that `path` has one of the suffixes, is in a folder, and is no file in `keep`.

    The suffixes stop swapped arguments from overwriting a file of another kind. `keep` lists the
    inputs that could not be recovered from the result.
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
