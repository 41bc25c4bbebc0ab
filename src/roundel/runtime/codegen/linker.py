"""Statically links ELF object files for x86-64 or AArch64 into a flat `image`.

The sections are laid end to end and their PC-relative relocations are applied. Each undefined
symbol gets a slot for its address, as in a global offset table, and a stub that jumps through it.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from roundel.runtime import image

_X86_64, _AARCH64 = 62, 183
_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS = 2, 4, 8
_WRITABLE, _ALLOCATED = 1, 2
_PAGE = 4096
#: An import's stub takes the first 8 bytes, and its slot the rest.
_IMPORT_BYTES, _SLOT_OFFSET = 16, 8
#: `jmp [rip + 2]` and padding, or `ldr x16, 8; br x16`.
_STUBS = {
    _X86_64: bytes.fromhex("ff2502000000cccc"),
    _AARCH64: struct.pack("<2I", 0x58000050, 0xD61F0200),
}

# The relocation types, by their numbers in each architecture's ABI.
#: R_X86_64_PC32, R_X86_64_PLT32 and R_AARCH64_PREL32.
_RELATIVE_WORD = {2, 4, 261}
#: R_AARCH64_JUMP26 and R_AARCH64_CALL26.
_BRANCH = {282, 283}
#: R_AARCH64_ADR_PREL_PG_HI21.
_PAGE_ADDRESS = 275
#: R_AARCH64_ADD_ABS_LO12_NC and R_AARCH64_LDST*_ABS_LO12_NC, with the log2 of the access's size.
_PAGE_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class LinkError(Exception):
    """The objects need more than an image can express."""


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    is_global: bool
    #: Its offset in the image, or None if this object does not define it.
    offset: int | None


class _Object:
    def __init__(self, content: bytes, code: bytearray) -> None:
        """Parses an object file, and appends its code and data to `code`."""
        self._content = content
        self.machine, table, count = struct.unpack_from("<18xH20xQ12xH", content)
        if content[:6] != b"\x7fELF\x02\x01" or self.machine not in _STUBS:
            raise LinkError("the object is not ELF for x86-64 or AArch64")
        headers = struct.iter_unpack("<2I4Q2I2Q", content[table : table + 64 * count])
        self._sections = list(map(_Section._make, headers))
        self._starts: dict[int, int] = {}
        for number, section in enumerate(self._sections):
            if section.flags & _ALLOCATED and section.size:
                if section.flags & _WRITABLE or section.type == _NO_BITS:
                    raise LinkError("the object has writable data")
                code += bytes(-len(code) % max(section.alignment, 1))
                self._starts[number] = len(code)
                code += self._bytes_of(section)
        self.symbols = list(self._read_symbols())

    def _bytes_of(self, section: _Section) -> bytes:
        return self._content[section.offset : section.offset + section.size]

    def _read_symbols(self) -> Iterator[_Symbol]:
        (table,) = (section for section in self._sections if section.type == _SYMBOL_TABLE)
        names = self._bytes_of(self._sections[table.link])
        for name, info, section, value in struct.iter_unpack("<IBxHQ8x", self._bytes_of(table)):
            offset = self._starts[section] + value if section in self._starts else None
            yield _Symbol(names[name : names.index(0, name)].decode(), info >> 4 != 0, offset)

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """Yields each relocation's offset in the image, type, symbol and addend."""
        for section in self._sections:
            if section.type == _RELOCATIONS and section.info in self._starts:
                entries = struct.iter_unpack("<QIIq", self._bytes_of(section))
                for offset, kind, symbol, addend in entries:
                    yield self._starts[section.info] + offset, kind, self.symbols[symbol], addend


def link_image(objects: Sequence[bytes], exports: Iterable[str]) -> bytes:
    code = bytearray()
    parsed = [_Object(content, code) for content in objects]
    machine = parsed[0].machine
    offsets = {
        symbol.name: symbol.offset
        for one in parsed
        for symbol in one.symbols
        if symbol.is_global and symbol.offset is not None
    }
    code += bytes(-len(code) % _IMPORT_BYTES)
    imports = {}
    for one in parsed:
        for place, kind, symbol, addend in one.relocations():
            if symbol.offset is None and symbol.name not in offsets:
                offsets[symbol.name], imports[symbol.name] = len(code), len(code) + _SLOT_OFFSET
                code += _STUBS[machine].ljust(_IMPORT_BYTES, b"\0")
            target = offsets[symbol.name] if symbol.offset is None else symbol.offset
            _relocate(code, place, kind, target + addend)
    return image.encode(machine, bytes(code), imports, {name: offsets[name] for name in exports})


def _relocate(code: bytearray, place: int, kind: int, target: int) -> None:
    """Makes the word at `place` refer to `target`. Its field for that is zero until now."""
    if kind in _RELATIVE_WORD:
        field = _signed_field(target - place, 32)
    elif kind in _BRANCH:
        field = _signed_field((target - place) // 4, 26)
    elif kind == _PAGE_ADDRESS:
        pages = _signed_field(target // _PAGE - place // _PAGE, 21)
        field = (pages & 3) << 29 | (pages >> 2) << 5
    elif kind in _PAGE_OFFSET_SHIFTS:
        field = (target % _PAGE) >> _PAGE_OFFSET_SHIFTS[kind] << 10
    else:
        raise LinkError(f"the object has a relocation of type {kind}")
    (word,) = struct.unpack_from("<I", code, place)
    struct.pack_into("<I", code, place, word | field)


def _signed_field(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise LinkError("the code is too large")
    return value & ((1 << bits) - 1)
