"""Keeps compiled programs in a code cache on disk, with checksums and LRU eviction.

Whatever is wrong with an entry, the result is only a cache miss.
"""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs
from blake3 import blake3

from roundel.compiler.memory.allocation import aligned_bytes
from roundel.compiler.program import ALIGNMENT
from roundel.errors import FileError
from roundel.files import UNFINISHED_PREFIX, replacing
from roundel.runtime import host

MAX_CACHE_BYTES = 1 << 30
_SUFFIX = ".program"
_CHECKSUM_BYTES = 32
#: The size of a part's length field, which keeps each part aligned for use in place.
_LENGTH_BYTES = ALIGNMENT - _CHECKSUM_BYTES


def directory() -> Path:
    return Path(os.environ.get("ROUNDEL_CACHE_DIR") or platformdirs.user_cache_dir("roundel"))


@cache
def _source_digest() -> str:
    digest = blake3()
    for folder, subfolders, names in os.walk(Path(__file__).parents[1]):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (faster)
                digest.update(file.read())
    return digest.hexdigest()


def _installation() -> object:
    """Returns a value that changes when Roundel is upgraded or removed."""
    with suppress(OSError):
        status = Path(__file__).stat()
        return status.st_ino, status.st_mtime_ns
    return None


_INSTALLATION_AT_IMPORT = _installation()


def make_key(*inputs: object) -> str:
    """Returns the key for compiling `inputs` with this Roundel and LLVM, for this CPU."""
    system = (
        sys.platform,
        sys.version,
        host.architecture(),
        sorted(host.features()),
    )
    described = repr((inputs, system, llvmlite.__version__, _source_digest()))
    return blake3(described.encode()).hexdigest()


def _checksum(key: str, parts: Sequence[bytes | memoryview]) -> bytes:
    """Hashes the key with the parts, so that an entry is valid only under its own name."""
    digest = blake3(key.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Checks that nobody else can have written an entry, since it holds machine code."""
    shared = hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022)
    return stat.S_ISREG(status.st_mode) and not shared and status.st_size <= MAX_CACHE_BYTES


def _padding(part: bytes | memoryview) -> int:
    return -(len(part) + _LENGTH_BYTES) % ALIGNMENT


def load(key: str) -> list[memoryview] | None:
    path = directory() / f"{key}{_SUFFIX}"
    try:
        if not _is_trusted(status := path.lstat()):
            return None
        content = aligned_bytes(status.st_size).data
        with path.open("rb") as file:
            file.readinto(content)
    except OSError:
        return None
    checksum, rest = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, [rest]):
        return None
    with suppress(OSError):
        path.touch()
    parts = []
    while rest:
        end = _LENGTH_BYTES + int.from_bytes(rest[:_LENGTH_BYTES], "little")
        parts.append(rest[_LENGTH_BYTES:end])
        rest = rest[end + _padding(parts[-1]) :]
    return parts


def store(key: str, parts: Sequence[bytes | memoryview]) -> None:
    framed: list[bytes | memoryview] = []
    for part in parts:
        framed += [len(part).to_bytes(_LENGTH_BYTES, "little"), part, bytes(_padding(part))]
    size = sum(map(len, framed))
    # After an upgrade, a live process runs a mix of old and new modules, which no key describes.
    if size > MAX_CACHE_BYTES // 2 or _installation() != _INSTALLATION_AT_IMPORT:
        return
    with suppress(OSError, FileError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(directory() / f"{key}{_SUFFIX}", private=True) as file:
            file.writelines([_checksum(key, framed), *framed])
        # Trimming looks at every entry, so it happens about once for each hundredth of the limit.
        if int(key[:8], 16) / 16**8 < 100 * size / MAX_CACHE_BYTES:
            _trim()


def _trim() -> None:
    """Evicts the least recently used entries, and the unfinished files of killed processes."""
    entries = []
    for path in (*directory().glob(f"*{_SUFFIX}"), *directory().glob(f"{UNFINISHED_PREFIX}*")):
        with suppress(OSError):
            status = path.lstat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
