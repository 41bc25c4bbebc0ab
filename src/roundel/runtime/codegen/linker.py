"""Statically links ELF object files for x86-64, AArch64 or 32-bit Arm into a flat `image`.

The sections are laid end to end and their PC-relative relocations are applied. Each undefined
symbol gets a slot for its address, as in a global offset table, and a stub that jumps through it.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from roundel.runtime import image

_ARM, _X86_64, _AARCH64 = 40, 62, 183
_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS, _RELOCATIONS_WITHOUT_ADDENDS = 2, 4, 8, 9
#: Arm's table for unwinding the stack, which says only that these functions throw nothing.
_ARM_EXCEPTION_INDEX = 0x70000001
_WRITABLE, _ALLOCATED = 1, 2
_PAGE = 4096
#: An import's stub takes the first 8 bytes, and its slot the rest.
_IMPORT_BYTES, _SLOT_OFFSET = 16, 8
#: `ldr pc, [pc]`, where pc reads 8 ahead; `jmp [rip + 2]` and padding; `ldr x16, 8; br x16`.
_STUBS = {
    _ARM: struct.pack("<I", 0xE59FF000),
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
#: R_ARM_REL32, and then R_ARM_CALL and R_ARM_JUMP24.
_ARM_RELATIVE_WORD, _ARM_BRANCH = 3, {28, 29}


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
        (self.machine,) = struct.unpack_from("<18xH", content)
        is_elf32 = self.machine == _ARM
        magic = b"\x7fELF\x01\x01" if is_elf32 else b"\x7fELF\x02\x01"
        if content[:6] != magic or self.machine not in _STUBS:
            raise LinkError("the object is not ELF for x86-64, AArch64 or 32-bit Arm")
        table, count = struct.unpack_from("<32xI12xH" if is_elf32 else "<40xQ12xH", content)
        header = struct.Struct("<10I" if is_elf32 else "<2I4Q2I2Q")
        headers = header.iter_unpack(content[table : table + header.size * count])
        self._sections = list(map(_Section._make, headers))
        self._starts: dict[int, int] = {}
        for number, section in enumerate(self._sections):
            if is_elf32 and section.type == _ARM_EXCEPTION_INDEX:
                continue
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
        if self.machine == _ARM:
            fields = struct.iter_unpack("<2I4xBxH", self._bytes_of(table))
            entries = [(name, info, section, value) for name, value, info, section in fields]
        else:
            entries = list(struct.iter_unpack("<IBxHQ8x", self._bytes_of(table)))
        for name, info, section, value in entries:
            offset = self._starts[section] + value if section in self._starts else None
            yield _Symbol(names[name : names.index(0, name)].decode(), info >> 4 != 0, offset)

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """Yields each relocation's offset in the image, type, symbol and addend."""
        for section in self._sections:
            if (start := self._starts.get(section.info)) is None:
                continue
            if section.type == _RELOCATIONS:
                entries = struct.iter_unpack("<QIIq", self._bytes_of(section))
                for offset, kind, symbol, addend in entries:
                    yield start + offset, kind, self.symbols[symbol], addend
            elif section.type == _RELOCATIONS_WITHOUT_ADDENDS:
                for offset, info in struct.iter_unpack("<2I", self._bytes_of(section)):
                    yield start + offset, info & 255, self.symbols[info >> 8], 0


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
    imports, relocate = {}, _relocate_arm if machine == _ARM else _relocate
    for one in parsed:
        for place, kind, symbol, addend in one.relocations():
            if symbol.offset is None and symbol.name not in offsets:
                offsets[symbol.name], imports[symbol.name] = len(code), len(code) + _SLOT_OFFSET
                code += _STUBS[machine].ljust(_IMPORT_BYTES, b"\0")
            target = offsets[symbol.name] if symbol.offset is None else symbol.offset
            relocate(code, place, kind, target + addend)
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


def _relocate_arm(code: bytearray, place: int, kind: int, target: int) -> None:
    """Does the same for 32-bit Arm, where the field holds the addend until now."""
    (word,) = struct.unpack_from("<I", code, place)
    if kind == _ARM_RELATIVE_WORD:
        word = (word + target - place) % 2**32
    elif kind in _ARM_BRANCH:
        addend = (word & 0x7FFFFF) - (word & 0x800000)
        word = word & 0xFF000000 | _signed_field((target - place) // 4 + addend, 24)
    else:
        raise LinkError(f"the object has a relocation of type {kind}")
    struct.pack_into("<I", code, place, word)


def _signed_field(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise LinkError("the code is too large")
    return value & ((1 << bits) - 1)
