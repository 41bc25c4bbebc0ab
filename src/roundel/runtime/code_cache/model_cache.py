"""Opens a large model that has run before without reading it, by a memo of its file's identity.

The memo gives the model's digest and names a copy of it in the code cache. A session maps that
copy and reads it only if it needs the graph, so it does not depend on the user's file.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from roundel.compiler.program import ALIGNMENT
from roundel.formats.content import Content
from roundel.formats.identity import FileIdentity
from roundel.formats.source import ModelFile
from roundel.ir.locks import importing
from roundel.runtime.code_cache import blobs, cache, leases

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
    return ModelFile.restored(path, memo["format"], memo["digest"], *_split(copy, memo))


def _split(copy: memoryview, memo: dict[str, Any]) -> tuple[Content, dict[str, Content]]:
    """Returns the model's own bytes, and its external data by location."""
    content, *external = (copy[start:end] for start, end in memo["ranges"])
    return content, dict(zip(memo["locations"], external, strict=True))


def remember(file: ModelFile) -> None:
    """Stores a copy of a model and its memo, unless its files may have changed unnoticed."""
    identity, external = file.identity, file.external_identities
    if not leases.AVAILABLE or not identity:
        return
    if not file.external_files and len(file.content) < blobs.MIN_BYTES:
        return
    paths = {str(Path(file.name).parent / name): known for name, known in external.items()}
    with suppress(OSError):
        for path, known in {file.name: identity, **paths}.items():
            # Writes through a mapping do not always update a file's times.
            if _identity(path) != known or leases.has_writer(path):
                return
        with importing():
            from roundel.runtime.code_cache.compile_lock import compiling_alone

        with compiling_alone(key := _key(file.name, identity)):
            if stored := _recall(file.name):
                # By now the path may lead to another model.
                if stored.digest == file.digest:
                    file.use_copies(stored.content, stored.external_files)
            else:
                _store(key, file)


def _store(key: str, file: ModelFile) -> None:
    pieces, ranges = _laid_out([file.content, *file.external_files.values()])
    if stored := blobs.store(pieces):
        name, copy = stored
        memo = {
            "blob": name,
            "ranges": ranges,
            "format": file.format,
            "digest": file.digest,
            "locations": list(file.external_files),
            "external_identities": file.external_identities,
        }
        cache.store_memo(key, memo)
        file.use_copies(*_split(copy, memo))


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
