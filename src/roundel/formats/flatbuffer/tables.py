"""A FlatBuffer's table, for the accessors that the schema's classes call."""

import struct
from typing import Any

from flatbuffers.table import Table

_OFFSET = struct.Struct("<I")
_SIGNED_OFFSET = struct.Struct("<i")
_SHORT_OFFSET = struct.Struct("<H")


def field_slot(number: int) -> int:
    """Where a table's layout lists a field, after the two sizes that it starts with."""
    return 4 + 2 * number


class CheckedTable(Table):  # type: ignore[misc]
    """Finds its layout once, where the library's own does so for each field, and at length.

    Like that one, it raises struct.error, ValueError or TypeError for a place outside the file.
    """

    def __init__(self, table: Table) -> None:
        self.Bytes, self.Pos = table.Bytes, table.Pos
        self._layout = self.Pos - _SIGNED_OFFSET.unpack_from(self.Bytes, self.Pos)[0]
        if self._layout < 0:
            raise ValueError("a table's layout lies before the start of the file")
        self._layout_size = _SHORT_OFFSET.unpack_from(self.Bytes, self._layout)[0]

    def Offset(self, slot: int) -> Any:  # noqa: N802
        if slot >= self._layout_size:
            return 0
        return _SHORT_OFFSET.unpack_from(self.Bytes, self._layout + slot)[0]

    def Get(self, flags: Any, place: int) -> Any:  # noqa: N802
        return flags.packer_type.unpack_from(self.Bytes, place)[0]

    def Indirect(self, place: int) -> Any:  # noqa: N802
        return place + _OFFSET.unpack_from(self.Bytes, place)[0]

    def Vector(self, field: int) -> Any:  # noqa: N802
        return self.Indirect(self.Pos + field) + _OFFSET.size

    def VectorLen(self, field: int) -> Any:  # noqa: N802
        return _OFFSET.unpack_from(self.Bytes, self.Indirect(self.Pos + field))[0]

    def String(self, place: int) -> bytes:  # noqa: N802
        """A string is its length, its bytes and a zero. The library takes a part for the whole."""
        start = self.Indirect(place) + _OFFSET.size
        end = start + _OFFSET.unpack_from(self.Bytes, start - _OFFSET.size)[0]
        if end >= len(self.Bytes):
            raise ValueError("the file ends in the middle of a name")
        return bytes(self.Bytes[start:end])


def checked(accessors: Any) -> Any:
    """The same instance of a generated class, now on a CheckedTable."""
    accessors._tab = CheckedTable(accessors._tab)
    return accessors
