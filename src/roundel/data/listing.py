"""Lists the files that a folder holds or that a list file names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from roundel.data.text import lines_of, read_text
from roundel.errors import FileError
from roundel.files import PathLike, failing_as

_LEFT_BY_SYSTEMS = ("thumbs.db", "desktop.ini", "__macosx")
_ENTRY = re.compile(r'"([^"]+)"|([^\s"]+)')
#: A row of a table. Files may be named by whole numbers, so it has a decimal point or a comma.
_NUMBERS = re.compile(r"[-+\d\s]*+[.,;][-+.,;eE\d\s]*+")


def folder_entries(folder: Path) -> list[Path]:
    """Returns the entries that are not hidden, in natural order: 2 comes before 10."""
    with failing_as(f"cannot read {folder}"):
        names = [path.name for path in folder.iterdir()]
    shown = (n for n in names if not n.startswith(".") and n.lower() not in _LEFT_BY_SYSTEMS)
    return [folder / name for name in sorted(shown, key=natural_sort_key)]


def natural_sort_key(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name


def listed_files(path: PathLike) -> Iterator[tuple[str, list[Path]]]:
    """Yields the location and the files of each line that names some."""
    if (text := read_text(path)) is None:
        raise FileError(
            f"{path} is not a .npy, .npz, HDF5, CSV or WAV file, an image, or a list of files",
            remedy="raw files go in a folder or a list",
        )
    for number, line in enumerate(lines_of(text), 1):
        place = f"{path}, line {number}"
        if files := _files_in(line.strip(), Path(path).parent, place):
            yield place, files


def _files_in(line: str, folder: Path, place: str) -> list[Path]:
    if whole := _resolve(line, folder):
        return [whole]
    files = []
    for quoted, bare in _ENTRY.findall("" if line.startswith("#") else line):
        if not (file := _resolve(quoted or bare, folder)):
            if _NUMBERS.fullmatch(line):
                raise FileError(
                    f"{place}: it holds numbers, where a list names files",
                    remedy="end a table's name in .csv, or give --data-format csv",
                )
            raise FileError(
                f"{place}: there is no file {quoted or bare!r:.200}",
                remedy="a list has a line for each sample, with spaces between its files",
            )
        files.append(file)
    return files


def _resolve(name: str, folder: Path) -> Path | None:
    """Finds a file from the current folder, as ONE does, or else from the list's folder.

    A list may have been written on Windows, with backslashes.
    """
    places = (
        start / path for path in (name, name.replace("\\", "/")) for start in (Path(), folder)
    )
    return next(filter(os.path.isfile, places), None)
