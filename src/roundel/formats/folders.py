"""Reads the files that a manifest lists, refusing any path or link that leaves its folder."""

import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from roundel.errors import FileError
from roundel.files import failing_as, inner_path
from roundel.formats.content import Content, read_content

#: Gives the bytes of the file with a relative path, or None if there is no such file.
FileReader = Callable[[str], Content | None]


def folder_reader(folder: Path, place: str) -> FileReader:
    """Returns a reader that is confined to the folder, which errors call `place`."""
    root = Path(os.path.realpath(folder))

    def read(name: str) -> Content | None:
        path = root
        with failing_as(f"cannot read {name!r}"):
            for part in name.split("/"):
                found = _entry(path, part)
                if found is None:
                    return None
                path = Path(os.path.realpath(path / found))
                if not path.is_relative_to(root):
                    raise FileError(f"{name!r} is a link that leads outside {place}")
            return read_content(path) if path.is_file() else None

    return read


def _entry(folder: Path, wanted: str) -> str | None:
    if (folder / wanted).exists():
        return wanted
    return matching_name(wanted, os.listdir(folder) if folder.is_dir() else ())  # noqa: PTH208


def read_listed(read: FileReader, names: Iterable[str], listing: str, place: str) -> list[Content]:
    """Reads each named file. Errors call the manifest `listing`, and its folder `place`."""
    parts, read_once = [], cache(read)
    for name in names:
        if (path := inner_path(name)) is None:
            raise FileError(f"{listing} lists {name!r:.200}, which is outside {place}")
        content = read_once(path)
        if content is None:
            raise FileError(f"{listing} lists {name!r:.200}, but {place} has no such file")
        parts.append(content)
    return parts


def matching_name(wanted: str, names: Iterable[str]) -> str | None:
    """Finds a name in any letter case, as Windows and macOS do. An exact match wins."""
    matches = [name for name in names if name.casefold() == wanted.casefold()]
    if wanted in matches:
        return wanted
    if len(matches) > 1:
        raise FileError(f"{wanted!r} could be {matches[0]!r} or {matches[1]!r}")
    return matches[0] if matches else None
