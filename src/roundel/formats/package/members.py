"""Finds a package's files in a folder or a zip archive, and never outside it."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from roundel.errors import FileError, located
from roundel.files import failing_as, inner_path
from roundel.formats.content import Content, read_content
from roundel.formats.package.manifest import MANIFEST_PATH, Manifest, parse_manifest

#: What is read from a zip archive may come to this much, plus a multiple of the archive's size.
UNPACKED_ALLOWANCE = 256 << 20
MAX_EXPANSION = 20

#: Gives the bytes of the file with a relative path, or None if there is no such file.
Read = Callable[[str], Content | None]


class Package(NamedTuple):
    manifest: Manifest
    #: The manifest's bytes, and then those of each model that it lists.
    parts: list[Content]


def open_folder(folder: Path) -> Package:
    return _package(folder_reader(folder))


def folder_reader(folder: Path, place: str = "the package") -> Read:
    """`place` is what an error calls the folder."""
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
    return _choose(wanted, os.listdir(folder) if folder.is_dir() else ())  # noqa: PTH208


def open_zip(content: Content) -> Package:
    # Imported here because a folder in the code cache opens without it.
    from roundel.formats.archives import opened_archive

    with opened_archive(content, "the zip archive") as archive:
        files = (entry for entry in archive.entries if entry.filename[-1:] != "/")
        entries = {path: entry for entry in files if (path := inner_path(entry.filename))}
        root = _root_within(entries)
        limit = UNPACKED_ALLOWANCE + MAX_EXPANSION * len(content)
        unpacked = 0

        def read(name: str) -> Content | None:
            nonlocal unpacked
            found = _choose(root + name, entries)
            if found is None:
                return None
            unpacked += entries[found].file_size
            if unpacked > limit:
                raise FileError(
                    f"it unpacks to over {limit:,} bytes, the limit for an archive of its size",
                    remedy="if you trust it, unzip it and open the folder",
                )
            return archive.read(entries[found])

        return _package(read)


def _package(read: Read) -> Package:
    listing = read(MANIFEST_PATH)
    if listing is None:
        raise FileError(f"it is not an nnpackage, since it has no {MANIFEST_PATH}")
    with located(MANIFEST_PATH):
        manifest = parse_manifest(listing)
    return Package(manifest, [listing, *read_listed(read, manifest.models)])


def read_listed(
    read: Read, names: Iterable[str], listing: str = "the manifest", place: str = "the package"
) -> list[Content]:
    parts, read_once = [], cache(read)
    for name in names:
        if (path := inner_path(name)) is None:
            raise FileError(f"{listing} lists {name!r:.200}, which is outside {place}")
        content = read_once(path)
        if content is None:
            raise FileError(f"{listing} lists {name!r:.200}, but {place} has no such file")
        parts.append(content)
    return parts


def _choose(wanted: str, names: Iterable[str]) -> str | None:
    """Letter case only breaks ties, since it is free on the systems where many files are made."""
    matches = [name for name in names if name.casefold() == wanted.casefold()]
    if wanted in matches:
        return wanted
    if len(matches) > 1:
        raise FileError(f"{wanted!r} could be {matches[0]!r} or {matches[1]!r}")
    return matches[0] if matches else None


def _root_within(names: Iterable[str]) -> str:
    """An archive holds either the package's files or the folder that has them."""
    pattern = re.compile(rf"([^/]+/)?{MANIFEST_PATH}", re.IGNORECASE)
    roots = sorted({found[1] or "" for found in map(pattern.fullmatch, names) if found})
    if len(roots) > 1 and roots[0]:
        raise FileError(f"it holds several packages, {roots[0]!r} and {roots[1]!r} among them")
    return roots[0] if roots else ""
