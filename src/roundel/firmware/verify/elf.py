"""Reads an ELF file's size in flash, its code and its symbol table."""

import struct
from pathlib import Path
from typing import NamedTuple

_SHF_ALLOC, _SHF_EXECINSTR = 2, 4
_SHT_SYMTAB, _SHT_NOBITS = 2, 8
_STT_FUNC = 2
#: A symbol of a 32-bit file: the name's offset, the address, the size and the type.
_SYMBOL = struct.Struct("<IIIB3x")


class Function(NamedTuple):
    name: str
    start: int
    size: int

    def holds(self, address: int) -> bool:
        return 0 <= address - self.start < self.size


class _Section(NamedTuple):
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


def _sections(content: bytes) -> list[_Section]:
    """Returns the section headers, or none for a file of another format."""
    if content[:4] != b"\x7fELF":
        return []
    is_32_bit = content[4] == 1
    head, entry = ("<32xI10xHH", "<4xIIIIII") if is_32_bit else ("<40xQ10xHH", "<4xIQQQQI")
    table, step, count = struct.unpack_from(head, content)
    return [_Section(*struct.unpack_from(entry, content, table + step * n)) for n in range(count)]


def flash_bytes(path: Path) -> int | None:
    """Returns the size of code, constants and initial data, or None if it is not ELF or is LTO."""
    sections = _sections(path.read_bytes())
    return sum(s.size for s in sections if s.flags & _SHF_ALLOC and s.kind != _SHT_NOBITS) or None


def code_segments(path: Path) -> list[tuple[int, memoryview]]:
    """Returns the address and the content of each executable section."""
    content = path.read_bytes()
    return [
        (section.address, memoryview(content)[section.offset : section.offset + section.size])
        for section in _sections(content)
        if section.flags & _SHF_EXECINSTR
    ]


def functions(path: Path) -> list[Function]:
    """Returns the functions of a 32-bit program."""
    content = path.read_bytes()
    sections = _sections(content)
    found = []
    for table in (section for section in sections if section.kind == _SHT_SYMTAB):
        symbols = _SYMBOL.iter_unpack(content[table.offset : table.offset + table.size])
        for name, start, size, info in symbols:
            if info & 15 == _STT_FUNC:
                first = sections[table.link].offset + name
                text = content[first : content.index(0, first)].decode(errors="replace")
                # The lowest bit of a function's address marks Thumb code.
                found.append(Function(text, start & ~1, size))
    return found


def function_at(path: Path, address: int) -> str | None:
    """Returns the name of the function at an address of a 32-bit program."""
    return next((function.name for function in functions(path) if function.holds(address)), None)
