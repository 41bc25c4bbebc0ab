"""Defines the flat image, a form of machine code that loads without a linker, and loads it.

An image is position-independent code with its read-only data. Version 1 is, in little-endian order:

- the magic `RNDLCODE`, then six 32-bit words: the version, ELF's number for the machine, the number
  of imports, the number of exports, the size of the names, and the size of the code;
- a 32-bit offset into the code for each import, and then one for each export;
- their names in the same order, each ending in a zero byte;
- the code.

A loader copies the code to the start of a page, writes the 64-bit address of each import at its
offset, and makes the pages executable. There is no other relocation, and no writable data.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Mapping

from roundel.errors import RoundelError

MAGIC = b"RNDLCODE"
VERSION = 1
_HEADER = struct.Struct("<8s6I")


def encode(
    machine: int, code: bytes, imports: Mapping[str, int], exports: Mapping[str, int]
) -> bytes:
    """Returns an image, given the offsets of its imports' slots and of its exported functions."""
    names = b"".join(f"{name}\0".encode() for name in (*imports, *exports))
    offsets = struct.pack(f"<{len(imports) + len(exports)}I", *imports.values(), *exports.values())
    sizes = len(imports), len(exports), len(names), len(code)
    return _HEADER.pack(MAGIC, VERSION, machine, *sizes) + offsets + names + code


def decode(image: bytes) -> tuple[bytes, dict[str, int], dict[str, int]]:
    """Returns an image's code, imports and exports."""
    magic, version, _, imports, exports, name_bytes, code_bytes = _HEADER.unpack_from(image)
    if (magic, version) != (MAGIC, VERSION):
        raise RoundelError(f"the machine code is not an image of version {VERSION}")
    offsets = struct.unpack_from(f"<{imports + exports}I", image, _HEADER.size)
    start = _HEADER.size + 4 * len(offsets)
    names = image[start : start + name_bytes].decode().split("\0")[:-1]
    symbols = list(zip(names, offsets, strict=True))
    code = image[start + name_bytes :][:code_bytes]
    return code, dict(symbols[:imports]), dict(symbols[imports:])


class LoadedImage:
    """An image's code, which is executable for as long as this lives."""

    def __init__(self, image: bytes, provided: Mapping[str, int] | None = None) -> None:
        """Imports that are not `provided` are looked up in this process."""
        code, imports, exports = decode(image)
        # A copy, unlike a mapping of the file, works on a file system that is mounted noexec.
        self._pages = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
        self._pages.write(code)
        process = ctypes.CDLL(None, use_errno=True)
        for name, offset in imports.items():
            if (address := (provided or {}).get(name)) is None:
                address = ctypes.cast(process[name], ctypes.c_void_p).value
            struct.pack_into("<Q", self._pages, offset, address)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.exports = {name: self._base + offset for name, offset in exports.items()}
        # On Arm, Linux synchronizes the instruction cache when a page first becomes executable.
        pages = ctypes.c_void_p(self._base), ctypes.c_size_t(len(code))
        if process.mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC):
            raise RoundelError(
                f"this system does not run generated code: {os.strerror(ctypes.get_errno())}",
                remedy='use Session(..., engine="reference") or exported C',
            )

    def address(self, name: str) -> int:
        return self.exports[name]
