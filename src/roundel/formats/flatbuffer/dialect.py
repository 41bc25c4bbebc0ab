"""The two dialects of the FlatBuffers schema."""

from enum import Enum

from roundel.formats.content import Content


class Dialect(Enum):
    """The value is the identifier in bytes 4 to 7 of a file."""

    CIRCLE = b"CIR0"
    TFLITE = b"TFL3"

    @classmethod
    def of(cls, content: Content) -> "Dialect | None":
        return next((dialect for dialect in cls if content[4:8] == dialect.value), None)
