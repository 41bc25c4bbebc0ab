"""Opens a large model that has run before without reading it, by a memo of its file's identity.

The memo gives the model's digest and names a copy of it in the code cache. A session maps that
copy and reads it only if it needs the graph, so it does not depend on the user's file.
"""

import os
from contextlib import suppress
from pathlib import Path

from roundel.compiler.program import ALIGNMENT
from roundel.formats.content import Content
from roundel.formats.identity import FileIdentity
from roundel.formats.source import ModelFile
from roundel.runtime import blobs, cache, leases

#: A model of this size is mapped, so that the compiler can drop its pages as it packs them.
_MAP_FROM_BYTES = 8 << 20


def open_model(path: str, *, mapped: bool = False) -> ModelFile:
    with suppress(OSError):
        if leases.AVAILABLE and (file := _recall(path)):
            return file
        # This happens once for each model, so the copy that a mapping needs is worth its time.
        mapped |= leases.AVAILABLE and _identity(path).size >= _MAP_FROM_BYTES
    return ModelFile(path, mapped=mapped)


def _key(path: str, identity: FileIdentity) -> str:
    # The path decides where external data is.
    return cache.make_key("model", str(Path(path).absolute()), identity)


def _identity(path: str | Path) -> FileIdentity:
    return FileIdentity.of(os.stat(path))  # noqa: PTH116


def _recall(path: str) -> ModelFile | None:
    memo = cache.load_memo(_key(path, _identity(path)))
    if not memo:
        return None
    for relative, identity in memo["external_identities"].items():
        if _identity(Path(path).parent / relative) != tuple(identity):
            return None
    if not (copy := blobs.load(memo["blob"])):
        return None
    content, *external = (copy[start:end] for start, end in memo["ranges"])
    files: dict[str, Content] = dict(zip(memo["locations"], external, strict=True))
    return ModelFile.restored(path, memo["format"], memo["digest"], content, files)


def remember(file: ModelFile) -> None:
    """Stores a copy of a model and its memo, unless its files may have changed unnoticed."""
    identity, external = file.identity, file.external_identities
    if not leases.AVAILABLE or not identity:
        return
    if not file.external_files and len(file.content) < blobs.MIN_BYTES:
        return
    paths = {str(Path(file.name).parent / name): known for name, known in external.items()}
    try:
        for path, known in {file.name: identity, **paths}.items():
            # Writes through a mapping do not always update a file's times.
            if _identity(path) != known or leases.has_writer(path):
                return
        if _recall(file.name):
            return
    except OSError:
        return
    pieces, ranges = _laid_out([file.content, *file.external_files.values()])
    if stored := blobs.store(pieces):
        memo = {
            "blob": stored[0],
            "ranges": ranges,
            "format": file.format,
            "digest": file.digest,
            "locations": list(file.external_files),
            "external_identities": external,
        }
        cache.store_memo(_key(file.name, identity), memo)


def _laid_out(parts: list[Content]) -> tuple[list[Content], list[tuple[int, int]]]:
    """Returns the distinct parts with padding between them, and the range of each part."""
    pieces: list[Content] = []
    ranges, end = {}, 0
    for part in parts:
        if id(part) not in ranges:
            ranges[id(part)] = end, end + len(part)
            pieces += [part, bytes(-len(part) % ALIGNMENT)]
            end += len(part) + len(pieces[-1])
    return pieces, [ranges[id(part)] for part in parts]
