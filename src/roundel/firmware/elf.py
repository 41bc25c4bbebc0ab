"""How much room the sections of an ELF file take."""

import struct
from pathlib import Path

_ALLOCATED = 2
_WITHOUT_BYTES = 8


def flash_bytes(path: Path) -> int | None:
    """Code, constants and the first values of data. None for a file of another format."""
    content = path.read_bytes()
    if content[:4] != b"\x7fELF":
        return None
    head, section = ("<32xI10xHH", "<4xII8xI") if content[4] == 1 else ("<40xQ10xHH", "<4xIQ16xQ")
    table, step, count = struct.unpack_from(head, content)
    sections = (struct.unpack_from(section, content, table + step * n) for n in range(count))
    return sum(
        size for kind, flags, size in sections if flags & _ALLOCATED and kind != _WITHOUT_BYTES
    )
