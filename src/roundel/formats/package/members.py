"""Finds a package's files in a folder or a zip archive, and never outside it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from roundel.errors import FileError, located
from roundel.files import inner_path
from roundel.formats.content import Content
from roundel.formats.folders import FileReader, folder_reader, matching_name, read_listed
from roundel.formats.package.manifest import MANIFEST_PATH, Manifest, parse_manifest

#: What is read from a zip archive may come to this much, plus a multiple of the archive's size.
UNPACKED_ALLOWANCE = 256 << 20
MAX_EXPANSION = 20


class Package(NamedTuple):
    manifest: Manifest
    #: The manifest's bytes, and then those of each model that it lists.
    parts: list[Content]


def open_folder(folder: Path) -> Package:
    return _package(folder_reader(folder, "the package"))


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
            found = matching_name(root + name, entries)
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


def _package(read: FileReader) -> Package:
    listing = read(MANIFEST_PATH)
    if listing is None:
        raise FileError(f"it is not an nnpackage, since it has no {MANIFEST_PATH}")
    with located(MANIFEST_PATH):
        manifest = parse_manifest(listing)
    models = read_listed(read, manifest.models, "the manifest", "the package")
    return Package(manifest, [listing, *models])


def _root_within(names: Iterable[str]) -> str:
    """Returns the package's folder within an archive, or "" if its files are at the top."""
    pattern = re.compile(rf"([^/]+/)?{MANIFEST_PATH}", re.IGNORECASE)
    roots = sorted({found[1] or "" for found in map(pattern.fullmatch, names) if found})
    if len(roots) > 1 and roots[0]:
        raise FileError(f"it holds several packages, {roots[0]!r} and {roots[1]!r} among them")
    return roots[0] if roots else ""
