"""Places a model's buffers after its FlatBuffer, so that they reach the file without a copy."""

import struct
from collections.abc import Sequence
from typing import Any

from circle_schema import circle

from roundel.formats.content import Content
from roundel.ir import Array

#: The offsets within a FlatBuffer reach no further.
MAX_FLATBUFFER_BYTES = (1 << 31) - 1
_ALIGNMENT = 16
_LENGTH = struct.Struct("<I")
_FILE_OFFSET = struct.Struct("<Q")
_UNPATCHED = 1


class Buffer:
    """Stands in for the generated class, and leaves a gap for the place of the data.

    An external buffer gives that place from the start of the file. Any other is an ordinary vector
    of the FlatBuffer, which may lie anywhere after the table that refers to it.
    """

    def __init__(self, data: Array | None, *, external: bool = False) -> None:
        self.data = data
        # ONE takes an external size of 1 for a gap that was never filled.
        self.external = external and data is not None and data.size > 1
        #: The gap's distance from the end of the FlatBuffer's tables.
        self.gap = 0

    def Pack(self, builder: Any) -> Any:  # noqa: N802
        circle.Buffer.BufferStart(builder)
        if self.data is not None and self.external:
            circle.Buffer.BufferAddSize(builder, self.data.size)
            circle.Buffer.BufferAddOffset(builder, _UNPATCHED)
        elif self.data is not None:
            builder.PrependUint32Slot(0, _UNPATCHED, 0)
        self.gap = builder.Offset()
        return circle.Buffer.BufferEnd(builder)


def lay_out(tables: bytearray, buffers: Sequence[Buffer]) -> list[Content] | None:
    """The pieces of the file in order, or None if the vectors do not fit in a FlatBuffer."""
    pieces: list[Content] = [memoryview(tables)]
    end = len(tables)
    for buffer in sorted(buffers, key=lambda buffer: buffer.external):
        if buffer.data is None:
            continue
        gap, size = len(tables) - buffer.gap, buffer.data.size
        length_bytes = 0 if buffer.external else _LENGTH.size
        padding = -(end + length_bytes) % _ALIGNMENT
        place = end + padding
        end = place + length_bytes + size
        pieces.append(bytes(padding))
        if buffer.external:
            _FILE_OFFSET.pack_into(tables, gap, place)
        elif end + _ALIGNMENT < MAX_FLATBUFFER_BYTES:
            _LENGTH.pack_into(tables, gap, place - gap)
            pieces.append(_LENGTH.pack(size))
        else:
            return None
        pieces.append(buffer.data.data)
    # Never empty, so that a buffer which holds a zip archive is not taken for an attached one.
    return [*pieces, bytes(_ALIGNMENT - end % _ALIGNMENT)]
