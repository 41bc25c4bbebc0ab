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
    """Replaces the generated class, and writes a placeholder for the offset of the data.

    An external buffer's offset counts from the start of the file. Any other is an ordinary vector
    of the FlatBuffer, which may lie anywhere after the table that refers to it.
    """

    def __init__(self, data: Array | None, *, external: bool = False) -> None:
        self.data = data
        # ONE takes an external size of 1 for a placeholder that was never patched.
        self.external = external and data is not None and data.size > 1
        # The placeholder's distance from the end of the FlatBuffer's tables.
        self.placeholder = 0

    def Pack(self, builder: Any) -> Any:  # noqa: N802
        circle.Buffer.BufferStart(builder)
        if self.data is not None and self.external:
            circle.Buffer.BufferAddSize(builder, self.data.size)
            circle.Buffer.BufferAddOffset(builder, _UNPATCHED)
        elif self.data is not None:
            builder.PrependUint32Slot(0, _UNPATCHED, 0)
        self.placeholder = builder.Offset()
        return circle.Buffer.BufferEnd(builder)


def lay_out(tables: bytearray, buffers: Sequence[Buffer]) -> list[Content] | None:
    """Patches the offsets and returns the file's pieces, or None if they overflow a FlatBuffer."""
    pieces: list[Content] = [memoryview(tables)]
    end = len(tables)
    for buffer in sorted(buffers, key=lambda buffer: buffer.external):
        if buffer.data is None:
            continue
        placeholder, size = len(tables) - buffer.placeholder, buffer.data.size
        length_bytes = 0 if buffer.external else _LENGTH.size
        padding = -(end + length_bytes) % _ALIGNMENT
        offset = end + padding
        end = offset + length_bytes + size
        pieces.append(bytes(padding))
        if buffer.external:
            _FILE_OFFSET.pack_into(tables, placeholder, offset)
        elif end + _ALIGNMENT < MAX_FLATBUFFER_BYTES:
            _LENGTH.pack_into(tables, placeholder, offset - placeholder)
            pieces.append(_LENGTH.pack(size))
        else:
            return None
        pieces.append(buffer.data.data)
    # Never empty, so that a buffer which holds a zip archive is not taken for an attached one.
    return [*pieces, bytes(_ALIGNMENT - end % _ALIGNMENT)]
