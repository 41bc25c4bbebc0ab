"""Keeps small entries in a code cache on disk, with checksums and LRU eviction.

Whatever is wrong with an entry, the result is only a cache miss. An entry is read whole, so large
data goes into `blobs`, which are mapped.
"""

import json
import os
import stat
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from io import BufferedReader
from operator import attrgetter
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import llvmlite
from blake3 import blake3

from roundel.compiler.memory.allocation import aligned_bytes
from roundel.compiler.program import ALIGNMENT
from roundel.errors import FileError
from roundel.files import UNFINISHED_PREFIX, replacing
from roundel.formats.identity import FileIdentity, reliable_identity
from roundel.ir.locks import importing
from roundel.ir.mapping import MappedFile

#: The cache takes a tenth of its disk, within these bounds.
MIN_CACHE_BYTES, MAX_CACHE_BYTES = 1 << 30, 8 << 30
# The suffixes of the cache's files. Nothing else in its folder is ever deleted.
PROGRAM, MEMO, BLOB, LOCK = ".program", ".memo", ".blob", ".compiling"
_MEMO_FOLDER = "memos"
_MAX_ENTRY_BYTES = 256 << 20
_CHECKSUM_BYTES = 32
#: The size of a part's length field, which keeps each part aligned for use in place.
_LENGTH_BYTES = ALIGNMENT - _CHECKSUM_BYTES
_HEX_DIGITS = "0123456789abcdef"
#: The blobs that this process has mapped, by name and identity. It does not evict them.
mapped_blobs: WeakValueDictionary[tuple[str, FileIdentity], MappedFile] = WeakValueDictionary()


def directory() -> Path:
    if chosen := os.environ.get("ROUNDEL_CACHE_DIR"):
        return Path(chosen)
    with importing():
        import platformdirs

    return Path(platformdirs.user_cache_dir("roundel"))


def _path_of(name: str) -> Path:
    """Memos are many and tiny, so they have a folder of their own."""
    return directory() / _MEMO_FOLDER / name if name.endswith(MEMO) else directory() / name


def _source_files(folder: str) -> list[str]:
    paths = []
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (faster)
        if name.endswith(".py"):
            paths.append(f"{folder}/{name}")
        elif name.isidentifier() and name != "__pycache__":
            with suppress(NotADirectoryError):
                paths += _source_files(f"{folder}/{name}")
    return paths


@cache
def _source_digest() -> str:
    """Hashes Roundel's source, unless none of its files has changed since that was last done."""
    paths = _source_files(str(Path(__file__).parents[2]))

    def read_and_hash() -> str:
        digest = blake3()
        for path in paths:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (faster)
                digest.update(file.read())
        return digest.hexdigest()

    statuses = list(map(os.stat, paths))
    if not reliable_identity(max(statuses, key=attrgetter("st_ctime_ns"))):
        return read_and_hash()
    identities = repr([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses])
    return str(memoized(blake3(identities.encode()).hexdigest(), read_and_hash))


def _installation() -> object:
    """Returns a value that changes when Roundel is upgraded or removed."""
    with suppress(OSError):
        status = Path(__file__).stat()
        return status.st_ino, status.st_mtime_ns
    return None


_INSTALLATION_AT_IMPORT = _installation()


def make_key(*inputs: object) -> str:
    """Returns the key for what this Roundel, Python and LLVM make of `inputs`."""
    described = repr((inputs, sys.platform, sys.version, llvmlite.__version__, _source_digest()))
    return blake3(described.encode()).hexdigest()


def _checksum(key: str, parts: Sequence[bytes | memoryview]) -> bytes:
    """Hashes the key with the parts, so that an entry is valid only under its own name."""
    digest = blake3(key.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def open_trusted(name: str) -> BufferedReader:
    """Opens a file of the cache. Raises OSError if anybody else can have written it."""

    def opener(path: str, flags: int) -> int:
        # Without O_NONBLOCK, a named pipe in the file's place would hang.
        return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))

    file = open(_path_of(name), "rb", opener=opener)  # noqa: SIM115
    status = os.fstat(file.fileno())
    shared = hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022)
    if shared or not stat.S_ISREG(status.st_mode):
        file.close()
        raise PermissionError(name)
    return file


def _padding(part: bytes | memoryview) -> int:
    return -(len(part) + _LENGTH_BYTES) % ALIGNMENT


def load(key: str, suffix: str = PROGRAM) -> list[memoryview] | None:
    try:
        with open_trusted(f"{key}{suffix}") as file:
            content = aligned_bytes(min(os.fstat(file.fileno()).st_size, _MAX_ENTRY_BYTES)).data
            file.readinto(content)
    except OSError:
        return None
    checksum, rest = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, [rest]):
        return None
    with suppress(OSError):
        os.utime(_path_of(f"{key}{suffix}"))
    parts = []
    while rest:
        end = _LENGTH_BYTES + int.from_bytes(rest[:_LENGTH_BYTES], "little")
        parts.append(rest[_LENGTH_BYTES:end])
        rest = rest[end + _padding(parts[-1]) :]
    return parts


def make_directory() -> Path:
    (folder := directory()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def store(key: str, parts: Sequence[bytes | memoryview], suffix: str = PROGRAM) -> None:
    framed: list[bytes | memoryview] = []
    for part in parts:
        framed += [len(part).to_bytes(_LENGTH_BYTES, "little"), part, bytes(_padding(part))]
    size = _CHECKSUM_BYTES + sum(map(len, framed))
    # After an upgrade, a live process runs a mix of old and new modules, which no key describes.
    if size > _MAX_ENTRY_BYTES or _installation() != _INSTALLATION_AT_IMPORT:
        return
    with suppress(OSError, FileError):
        path = _path_of(f"{key}{suffix}")
        make_directory()
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with replacing(path, private=True) as file:
            file.writelines([_checksum(key, framed), *framed])
        # Trimming looks at every file, so it happens about once for each hundredth of the limit.
        if int(key[:8], 16) / 16**8 < 100 * size / _size_limit():
            trim()


def load_memo(key: str) -> Any:
    """Returns the JSON value that was stored under a key, or None."""
    parts = load(key, MEMO)
    return parts and json.loads(bytes(parts[0]))


def store_memo(key: str, value: object) -> None:
    store(key, [json.dumps(value).encode()], MEMO)


def memoized(key: str, compute: Callable[[], object]) -> Any:
    """Returns a JSON value that is slow to compute, and keeps it for later processes."""
    if (value := load_memo(key)) is None:
        store_memo(key, value := compute())
    return value


def disk_bytes() -> tuple[int, int]:
    """Returns the size of the cache's disk, and its free space."""
    with importing():
        import shutil

    usage = shutil.disk_usage(directory())
    return usage.total, usage.free


def _size_limit() -> int:
    return min(max(disk_bytes()[0] // 10, MIN_CACHE_BYTES), MAX_CACHE_BYTES)


def trim() -> None:
    """Evicts the least recently used files, and the unfinished ones of killed processes."""
    statuses, spared = {}, {name for name, _ in list(mapped_blobs)}
    for path in (*directory().iterdir(), *directory().glob(f"{_MEMO_FOLDER}/*")):
        is_entry = path.suffix in (PROGRAM, MEMO, BLOB, LOCK) and not path.stem.strip(_HEX_DIGITS)
        if (is_entry or path.name.startswith(UNFINISHED_PREFIX)) and path.stem not in spared:
            with suppress(OSError):
                statuses[path] = path.lstat()

    def last_use(path: Path) -> int:
        # Touching a blob would change its identity, so its memo is touched instead.
        return statuses.get(_path_of(path.stem + MEMO), statuses[path]).st_mtime_ns

    room = _size_limit()
    for path in sorted(statuses, key=last_use, reverse=True):
        room -= statuses[path].st_size
        if room < 0:
            with suppress(OSError):
                path.unlink()
