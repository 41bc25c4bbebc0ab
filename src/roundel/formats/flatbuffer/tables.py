"""Implements a FlatBuffers table that checks its bounds and caches its vtable."""

import struct
from typing import Any

from flatbuffers.table import Table

_OFFSET = struct.Struct("<I")
_SIGNED_OFFSET = struct.Struct("<i")
_SHORT_OFFSET = struct.Struct("<H")


def field_slot(number: int) -> int:
    """Returns a field's offset in a vtable, which starts with two 16-bit sizes."""
    return 4 + 2 * number


class CheckedTable(Table):  # type: ignore[misc]
    """A table that looks up its vtable once, where the library's does so for every field.

    Like the library's, it raises struct.error, ValueError or TypeError for an offset outside the
    file.
    """

    def __init__(self, table: Table) -> None:
        self.Bytes, self.Pos = table.Bytes, table.Pos
        self._vtable = self.Pos - _SIGNED_OFFSET.unpack_from(self.Bytes, self.Pos)[0]
        if self._vtable < 0:
            raise ValueError("a table's vtable lies before the start of the file")
        self._vtable_size = _SHORT_OFFSET.unpack_from(self.Bytes, self._vtable)[0]

    def Offset(self, slot: int) -> Any:  # noqa: N802
        if slot >= self._vtable_size:
            return 0
        return _SHORT_OFFSET.unpack_from(self.Bytes, self._vtable + slot)[0]

    def Get(self, flags: Any, offset: int) -> Any:  # noqa: N802
        return flags.packer_type.unpack_from(self.Bytes, offset)[0]

    def Indirect(self, offset: int) -> Any:  # noqa: N802
        return offset + _OFFSET.unpack_from(self.Bytes, offset)[0]

    def Vector(self, field: int) -> Any:  # noqa: N802
        return self.Indirect(self.Pos + field) + _OFFSET.size

    def VectorLen(self, field: int) -> Any:  # noqa: N802
        return _OFFSET.unpack_from(self.Bytes, self.Indirect(self.Pos + field))[0]

    def String(self, offset: int) -> bytes:  # noqa: N802
        """Reads a string, and refuses a truncated one, which the library would accept."""
        start = self.Indirect(offset) + _OFFSET.size
        end = start + _OFFSET.unpack_from(self.Bytes, start - _OFFSET.size)[0]
        if end >= len(self.Bytes):
            raise ValueError("the file ends in the middle of a name")
        return bytes(self.Bytes[start:end])


def checked(accessors: Any) -> Any:
    """Switches an instance of a generated class to a CheckedTable, and returns it."""
    accessors._tab = CheckedTable(accessors._tab)
    return accessors
