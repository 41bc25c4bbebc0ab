"""Opens a GGUF model as a model file, and keeps the conversion in the code cache.

A later process finds it there by the identities of the GGUF files, and maps it without reading it.
"""

from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from roundel.formats.content import Content
from roundel.formats.identity import reliable_identity
from roundel.formats.source import ModelFile
from roundel.ir.locks import importing
from roundel.llm.gguf.location import find_parts
from roundel.runtime.code_cache import blobs, cache, leases


class GgufFile(ModelFile):
    """Its content is the converted model, as a Circle file."""

    parts: list[Path]

    @property
    def size(self) -> int:
        return sum(part.stat().st_size for part in self.parts)


def open_gguf(location: str) -> ModelFile:
    parts = find_parts(location)
    key = _key(parts)
    name = cache.load_memo(key) if key else None
    content: Content | None = blobs.load(name) if name else None
    if content is None:
        pieces = _converted(location)
        if key and _key(parts) == key and (stored := blobs.store(pieces)):
            name, content = stored
            cache.store_memo(key, name)
        else:
            content = b"".join(pieces)
            name = blake3(content).hexdigest()
    file = GgufFile.restored(location, "gguf", str(name), content, {})
    file.parts = parts
    return file


def _key(parts: list[Path]) -> str | None:
    """Returns None if the files may change unnoticed."""
    with suppress(OSError):
        identities = [reliable_identity(part.stat()) for part in parts]
        # Writes through a mapping do not always update a file's times.
        is_still = leases.AVAILABLE and not any(leases.has_writer(str(part)) for part in parts)
        if is_still and all(identities):
            return cache.make_key("gguf", identities)
    return None


def _converted(location: str) -> list[Content]:
    with importing():
        from roundel.formats.flatbuffer.dialect import Dialect
        from roundel.formats.flatbuffer.writer import file_pieces
        from roundel.llm.conversion import convert_checkpoint

    return file_pieces(convert_checkpoint(location), Dialect.CIRCLE)
