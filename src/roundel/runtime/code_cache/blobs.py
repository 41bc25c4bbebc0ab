"""Keeps large data in the code cache as content-addressed files, which processes map and share.

A blob is named for its hash, so programs with equal weights share one. It is hashed again only if
its identity has changed, or once after the system has started, in case power failed as it was
written.
"""

import mmap
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache as once
from io import BufferedReader
from pathlib import Path

from blake3 import blake3

from roundel.compiler.memory.allocation import aligned_bytes
from roundel.errors import FileError
from roundel.files import replacing
from roundel.formats.content import Content
from roundel.formats.identity import FileIdentity
from roundel.ir.mapping import drop_pages
from roundel.runtime.code_cache import cache
from roundel.runtime.code_cache.leases import map_leased

#: Less than this is read and hashed sooner than it is mapped.
MIN_BYTES = 1 << 20
_PIECE_BYTES = 16 << 20
#: A new blob is dated this far back, so that any later write changes its time on any file system.
_BACKDATED_NANOSECONDS = 4 * 10**9


def load(name: str) -> memoryview | None:
    """Returns a blob's bytes, which are page-aligned. They are a copy if no mapping is safe."""
    with suppress(OSError), cache.open_trusted(f"{name}{cache.BLOB}") as file:
        return _verified(name, file)
    return None


def store(parts: Sequence[Content]) -> tuple[str, memoryview] | None:
    """Stores the parts end to end, and returns the blob's name and its bytes in the cache."""
    name = _hash(parts)
    if stored := load(name):
        return name, stored
    with suppress(OSError, FileError):
        path = cache.make_directory() / f"{name}{cache.BLOB}"
        if sum(map(len, parts)) > cache.disk_bytes()[1] // 2:
            return None
        with replacing(path, private=True) as new:
            # Large writes let Linux cache the file in huge pages.
            new.writelines(_pieces(parts))
            new.flush()
            dated = time.time_ns() - _BACKDATED_NANOSECONDS
            os.utime(new.name, ns=(dated, dated))
            written = FileIdentity.of(os.fstat(new.fileno()))
        with cache.open_trusted(path.name) as file:
            stored = _verified(name, file, written)
        cache.trim()
    return (name, stored) if stored else None


def _pieces(parts: Iterable[Content]) -> Iterator[memoryview]:
    for part in parts:
        for first in range(0, len(part), _PIECE_BYTES):
            yield memoryview(part)[first : first + _PIECE_BYTES]
            drop_pages(part)


def _hash(parts: Iterable[Content]) -> str:
    digest = blake3()
    for piece in _pieces(parts):
        digest.update(piece)
    return digest.hexdigest()


@once
def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


def _verified(
    name: str, file: BufferedReader, written: FileIdentity | None = None
) -> memoryview | None:
    """Returns the file's bytes if they have this hash. `written` is what this process wrote."""
    identity = FileIdentity.of(os.fstat(file.fileno()))
    if known := cache.mapped_blobs.get((name, identity)):
        return memoryview(known)
    mapping = map_leased(file.fileno())
    # Only with the lease held does the file stay as its identity describes it.
    identity = FileIdentity.of(os.fstat(file.fileno()))
    if mapping is None:
        copy = aligned_bytes(identity.size).data
        file.readinto(copy)
        # Only eviction reads this memo.
        cache.store_memo(name, [])
        return copy if _hash([copy]) == name else None
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    content, proof = memoryview(mapping), [_boot_id(), *identity]
    if cache.load_memo(name) != proof:
        # Renaming a new file changes nothing but the time of its last change.
        is_as_written = written and identity == written._replace(changed=identity.changed)
        if not is_as_written and _hash([content]) != name:
            return None
        if identity.modified <= time.time_ns() - _BACKDATED_NANOSECONDS:
            cache.store_memo(name, proof)
    cache.mapped_blobs[name, identity] = mapping
    return content
